// A connected socket that never blocks in a write. A subclass can put TLS on it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

namespace moesplit {

using ByteSpan = std::span<const std::byte>;

// Methods throw NetworkError when the connection is lost, and DeadlinePassed.
class Transport {
 public:
  static constexpr size_t kMaxParts = 16;

  // The descriptor stays the caller's.
  explicit Transport(int descriptor) : descriptor_(descriptor) {}
  virtual ~Transport() = default;

  // How many bytes went. After 0, the next call must start with the same ones.
  virtual size_t Send(std::span<const ByteSpan> parts);
  // Waits for some bytes, or with `whole` for as many as fit, if that is cheap.
  virtual size_t Receive(std::span<std::byte> into, bool whole);
  // Waits until a write can go on, or until Receive would not wait, and then says so.
  virtual bool AwaitRoom();

  // Waits for some of poll's events, and returns those that came.
  int Wait(int events);
  void SetDeadline(std::optional<double> seconds_from_now);
  // To be called before the descriptor is closed, since another file may then get its number.
  void Detach() { descriptor_ = -1; }

 protected:
  // A signal has cut a wait short. This may throw.
  virtual void OnSignal() {}

 private:
  // Receives without blocking, or returns 0.
  size_t Poll(std::span<std::byte> into);

  int descriptor_;
  std::optional<int64_t> deadline_ns_;
  int64_t poll_gain_ns_ = 0;
};

}  // namespace moesplit
