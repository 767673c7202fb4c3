// The Exchange messages of experts.proto, encoded and decoded without copying their tensors.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "net/transport.h"
#include "runtime/experts.h"

namespace moesplit {

struct ExchangeError {
  enum Kind { kInvalidRequest = 1, kLayerNotHere = 2, kOutOfMemory = 3, kUnreadable = 4 };

  int kind = 0;
  std::string message;
};

struct ExchangeResponse {
  std::optional<ExchangeError> error = {};
  int64_t compute_ns = 0;
  ByteSpan sums = {};
};

// A message as a list of parts. It points to the tensors, which must outlive it.
class Encoded {
 public:
  explicit Encoded(const ExpertRequest& request);
  explicit Encoded(const ExchangeResponse& response);
  Encoded(const Encoded&) = delete;

  std::span<const ByteSpan> parts() const { return {parts_, part_count_}; }

 private:
  void AddVarint(uint64_t value);
  void AddNumber(uint64_t key, uint64_t value);
  void AddBytes(uint64_t key, ByteSpan bytes);

  std::byte scalars_[128];  // keys, numbers and lengths
  size_t listed_ = 0, written_ = 0;
  ByteSpan parts_[6];
  size_t part_count_ = 0;
};

// Both throw std::invalid_argument. Fields come in any order, and the last of a kind counts.
ExpertRequest DecodeRequest(ByteSpan message);
// Unless it is an error, it must have so many bytes of sums.
ExchangeResponse DecodeResponse(ByteSpan message, size_t sum_bytes);

}  // namespace moesplit
