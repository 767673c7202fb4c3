// How weights lie in memory once repacked.
//
// A matrix is cut into panels of 32 rows, and a panel is a run of blocks from left to right.
// Inside a block the rows are interleaved, so that a vector lane is an output row and no kernel
// ever sums across lanes. Every instruction set reads the same bytes.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

namespace moesplit {

inline constexpr int kPanelRows = 32;

// Scalars that the kernels widen to f32. They have no arithmetic of their own.
enum class Half : uint16_t {};
enum class Bfloat : uint16_t {};
enum class Exponent : uint8_t {};  // 2^(value - 128)
enum class Fp8 : uint8_t {};       // a sign, four bits of exponent and three of mantissa
enum class HalvedFp8 : uint8_t {};

// Four bytes of each row. A byte stands for one column, or for one bit field of several.
struct Line {
  uint32_t rows[kPanelRows];
};

// Codes hold 32 columns as eight quads of four. `Set` takes one byte per column. Kernels
// multiply by weight + kOffset, which lies in [0, kMax], and take the offset out afterwards.

// Stores `kWidth` bits of each code, from bit `kShift` up, in `kWidth` lines.
template <int kWidth, int kShift>
void SetPlane(Line* lines, int row, const uint8_t* codes) {
  constexpr int kQuadsPerLine = 8 / kWidth;
  constexpr uint32_t kMask = 0x01010101u * ((1u << kWidth) - 1);
  uint32_t quads[8];
  std::memcpy(quads, codes, sizeof(quads));
  for (int line = 0; line < kWidth; ++line) {
    uint32_t packed = 0;
    for (int i = 0; i < kQuadsPerLine; ++i) {
      packed |= (quads[line * kQuadsPerLine + i] >> kShift & kMask) << (i * kWidth);
    }
    lines[line].rows[row] = packed;
  }
}

// weight = code - kZero, in a plane of low bits and, for 3, 5 and 6 bits, one of high bits.
template <int kBits, int kZero>
struct Planes {
  static constexpr int kLowBits = kBits >= 4 ? 4 : 2;
  static constexpr int kHighBits = kBits - kLowBits;
  static constexpr int kOffset = kZero;
  static constexpr int kMax = (1 << kBits) - 1;
  Line lines[kBits];

  void Set(int row, const uint8_t* codes) {
    SetPlane<kLowBits, 0>(lines, row, codes);
    if constexpr (kHighBits > 0) SetPlane<kHighBits, kLowBits>(lines + kLowBits, row, codes);
  }
};

// weight = 1 for a set bit, and -1 for a clear one.
struct SignBits {
  static constexpr int kOffset = 1;
  static constexpr int kMax = 2;
  Line lines[1];

  void Set(int row, const uint8_t* codes) { SetPlane<1, 0>(lines, row, codes); }
};

// weight = the code as a signed byte.
struct Bytes {
  static constexpr int kOffset = 128;
  static constexpr int kMax = 255;
  Line lines[8];

  void Set(int row, const uint8_t* codes) { SetPlane<8, 0>(lines, row, codes); }
};

// weight = Table::kValues[code], for codes of four bits.
template <class Table>
struct Codebook {
  static constexpr int kOffset = Table::kOffset;
  static constexpr int kMax = Table::kMax;
  Line lines[4];

  void Set(int row, const uint8_t* codes) { SetPlane<4, 0>(lines, row, codes); }
};

// One column of unquantised weights.
template <class Scalar>
struct FloatColumn {
  static constexpr int kColumns = 1;
  Scalar rows[kPanelRows];
};

// Stands in for a field that a layout lacks. Fields of one type may not overlap, hence the tag.
template <int kTag>
struct Absent {};
template <bool kPresent, class Field, int kTag = 0>
using FieldIf = std::conditional_t<kPresent, Field, Absent<kTag>>;

// value = scale * weight + bias.
template <class Codes, class Scale = Half, bool kBiased = false>
struct Block32 {
  static constexpr int kColumns = 32;
  Codes codes;
  Scale scales[kPanelRows];
  [[no_unique_address]] FieldIf<kBiased, Half[kPanelRows]> biases;
};

// value = scale * weight, in a few runs of 32 columns. The scales divide the columns evenly.
template <class Codes, int kRuns, class Scale = Half, int kScales = 1>
struct BlockOfRuns {
  static constexpr int kColumns = 32 * kRuns;
  static constexpr int kGroup = kScales > kRuns ? 16 : 32;  // columns that are summed as integers
  Codes codes[kRuns];
  Scale scales[kScales][kPanelRows];
};

// A small integer for each row and each of a block's groups of columns.
template <int kGroups>
struct BytePerGroup {
  static constexpr int kCount = kGroups;
  int8_t values[kGroups][kPanelRows];

  void Set(int row, int group, int value) { values[group][row] = static_cast<int8_t>(value); }
};

// The same for values below 16, an even group in the low half of a byte. Expects zeroed memory.
template <int kGroups>
struct NibblePerGroup {
  static constexpr int kCount = kGroups;
  int8_t values[kGroups / 2][kPanelRows];

  void Set(int row, int group, int value) {
    values[group / 2][row] |= static_cast<int8_t>(value << (group % 2 * 4));
  }
};

// value = scale * group scale * weight - min scale * group min.
template <class Codes, class PerGroup, bool kMins = false, class Scale = Half>
struct Block256 {
  static constexpr int kColumns = 256;
  Codes codes[8];
  PerGroup group_scales;
  [[no_unique_address]] FieldIf<kMins, PerGroup> group_mins;
  Scale scales[kPanelRows];
  [[no_unique_address]] FieldIf<kMins, Half[kPanelRows], 1> min_scales;
};

}  // namespace moesplit
