// The forms that hidden states and sums take in an Exchange, and the adding of several nodes' sums.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

#include "runtime/memory.h"

namespace moesplit {

// The values of DType in experts.proto.
enum class DType { kF32 = 1, kF64 = 2, kBf16 = 3, kInt8Blocks = 4 };

// An element of an array in a message, which need not be aligned.
template <class T>
T At(const std::byte* bytes, size_t index) {
  T value;
  std::memcpy(&value, bytes + index * sizeof(T), sizeof(T));
  return value;
}

size_t RowBytes(DType type, int width);

// Rows of f32 as blocks of a scale and 32 int8, and one row back.
void PackBlocks(const float* values, size_t rows, int width, std::byte* out);
void UnpackBlocks(const std::byte* blocks, int width, float* out);

// Rounds to f32, f64 or bf16. `out` need not be aligned.
void WriteSums(const double* sums, int count, DType type, std::byte* out);

// Adds replies that each hold a part of some tokens' sums, in f64, and rounds once.
class PartialSums {
 public:
  void Start(int tokens, int width);
  // `part` has a row for each of `rows`.
  void Add(std::span<const int32_t> rows, std::span<const std::byte> part, DType type);
  // Writes f32 [tokens][width], and leaves alone the rows that nothing was added to.
  void Finish(std::span<std::byte> out) const;

 private:
  int width_ = 0;
  std::vector<bool> begun_;
  Scratch<double> totals_;
};

}  // namespace moesplit
