#include "runtime/wire.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "runtime/check.h"

namespace moesplit {
namespace {

constexpr int kBlockValues = 32;

struct Block {
  float scale;
  int8_t values[kBlockValues];
};

template <class T, class Convert>
void WriteEach(const double* sums, int count, std::byte* out, Convert convert) {
  for (int i = 0; i < count; ++i) {
    const T value = convert(sums[i]);
    std::memcpy(out + i * sizeof(T), &value, sizeof(T));
  }
}

// To the nearest, ties to even. A NaN stays one.
uint16_t ToBf16(double sum) {
  const float value = static_cast<float>(sum);
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  return value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

template <class Read>
void AddRow(double* total, int width, bool begun, Read read) {
  if (begun) {
    for (int i = 0; i < width; ++i) total[i] += read(i);
  } else {
    for (int i = 0; i < width; ++i) total[i] = read(i);
  }
}

}  // namespace

size_t RowBytes(DType type, int width) {
  switch (type) {
    case DType::kF32:
      return size_t{4} * width;
    case DType::kF64:
      return size_t{8} * width;
    case DType::kBf16:
      return size_t{2} * width;
    case DType::kInt8Blocks:
      return sizeof(Block) * CeilDiv(width, kBlockValues);
  }
  Refuse("there is no dtype ", static_cast<int>(type));
}

// Rounds as QuantizeBlock in simd/quantize.h does, which only an instruction set's file may
// include.
void PackBlocks(const float* values, size_t rows, int width, std::byte* out) {
  for (size_t row = 0; row < rows; ++row, values += width) {
    for (int first = 0; first < width; first += kBlockValues, out += sizeof(Block)) {
      float padded[kBlockValues] = {};
      std::copy_n(values + first, std::min(kBlockValues, width - first), padded);
      int32_t top = 0;  // magnitudes order like their bits, and a NaN above all carries through
      for (const float value : padded)
        top = std::max(top, std::bit_cast<int32_t>(value) & 0x7FFFFFFF);
      const float largest = std::bit_cast<float>(top);
      const float inverse = largest > 1e-30f ? 127 / largest : 0;
      Block block = {largest / 127, {}};
      for (int i = 0; i < kBlockValues; ++i) {  // adding 1.5 * 2^23 rounds into the low bits
        block.values[i] =
            static_cast<int8_t>(std::bit_cast<int32_t>(padded[i] * inverse + 0x1.8p23f));
      }
      std::memcpy(out, &block, sizeof(block));
    }
  }
}

void UnpackBlocks(const std::byte* blocks, int width, float* out) {
  for (int first = 0; first < width; first += kBlockValues) {
    const Block block = At<Block>(blocks, first / kBlockValues);
    const int count = std::min(kBlockValues, width - first);
    for (int i = 0; i < count; ++i) out[first + i] = block.scale * block.values[i];
  }
}

void WriteSums(const double* sums, int count, DType type, std::byte* out) {
  if (type == DType::kF64) {
    std::memcpy(out, sums, count * sizeof(double));
  } else if (type == DType::kF32) {
    WriteEach<float>(sums, count, out, [](double sum) { return static_cast<float>(sum); });
  } else {
    WriteEach<uint16_t>(sums, count, out, [](double sum) { return ToBf16(sum); });
  }
}

void PartialSums::Start(int tokens, int width) {
  Require(tokens > 0 && width > 0, "sums cannot be ", tokens, " by ", width);
  totals_.Fit(static_cast<size_t>(tokens) * width);
  begun_.assign(tokens, false);
  width_ = width;
}

void PartialSums::Add(std::span<const int32_t> rows, std::span<const std::byte> part, DType type) {
  const size_t row_bytes = RowBytes(type, width_);
  Require(type != DType::kInt8Blocks && part.size() == rows.size() * row_bytes,
          "the sums do not fit their rows");
  const std::byte* from = part.data();
  for (const int32_t row : rows) {
    Require(row >= 0 && row < std::ssize(begun_), "there is no row ", row);
    double* total = totals_.data() + static_cast<size_t>(row) * width_;
    if (type == DType::kF64) {
      AddRow(total, width_, begun_[row], [=](int i) { return At<double>(from, i); });
    } else if (type == DType::kF32) {
      AddRow(total, width_, begun_[row], [=](int i) { return At<float>(from, i); });
    } else {
      AddRow(total, width_, begun_[row],
             [=](int i) { return std::bit_cast<float>(uint32_t{At<uint16_t>(from, i)} << 16); });
    }
    begun_[row] = true;
    from += row_bytes;
  }
}

void PartialSums::Finish(std::span<std::byte> out) const {
  const size_t row_bytes = RowBytes(DType::kF32, width_);
  Require(out.size() == begun_.size() * row_bytes, "the output has the wrong size");
  for (size_t row = 0; row < begun_.size(); ++row) {
    if (begun_[row])
      WriteSums(totals_.data() + row * width_, width_, DType::kF32, &out[row * row_bytes]);
  }
}

}  // namespace moesplit
