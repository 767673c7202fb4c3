// One layer's part of a memory file that other processes on the host read. `Sharing` in
// experts.proto states the format.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>

namespace moesplit {

class SharedRegion {
 public:
  static constexpr int kMaxExperts = 1 << 12;

  // For experts of so many bytes, whole or in strips. Only what is written takes memory.
  static size_t Bytes(int experts, size_t expert_bytes);
  // Slices start on pages, so that a reader can pin any run of them.
  static size_t Stride(size_t slice_bytes);

  // Throws std::bad_alloc if that part of the file cannot be mapped.
  SharedRegion(int file, int64_t offset, size_t bytes);

  // Room for a shelf, which lasts until Clear.
  std::shared_ptr<std::byte> Take(size_t bytes);
  // Withdraws every expert, and frees every shelf.
  void Clear();

  // The slice's bytes must be complete, and stay as they are until it is withdrawn.
  void Publish(int expert, const std::byte* slice, int first, int width);
  void Withdraw(int expert);

 private:
  struct Entry {
    std::atomic<uint64_t> generation;  // odd while it is published
    uint64_t offset;
    uint32_t first, width;
  };
  static_assert(sizeof(Entry) == 24);

  Entry& EntryOf(int expert) const { return reinterpret_cast<Entry*>(memory_.get())[expert]; }

  std::shared_ptr<std::byte> memory_;
  size_t bytes_, taken_;
};

}  // namespace moesplit
