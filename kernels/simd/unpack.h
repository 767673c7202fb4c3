// Turns the fields of a layout into vectors whose lanes are the rows from `row` on.
#pragma once

#include "grid_layout.h"
#include "layouts.h"

namespace moesplit {
namespace {

MOESPLIT_INLINE F32 Widen(const float* from) { return Load<F32>(from); }
MOESPLIT_INLINE F32 Widen(const Half* from) { return LoadHalves(from); }
MOESPLIT_INLINE F32 Widen(const Bfloat* from) { return F32(LoadWords(from) << 16); }

MOESPLIT_INLINE F32 Widen(const Exponent* from) {
  const I32 exponent = LoadSignedBytes(from) & 255;
  return F32(exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23);  // 0 and 1 are subnormal
}

// Its bits are the top ones of an f16, but for one of the exponent. That divides it by 256.
MOESPLIT_INLINE F32 Fp8Over256(const void* from) {
  Half halves[kLanes];
  Store(halves, LoadBytesAsWords(from) << 7 & static_cast<int16_t>(0xBF80));
  return LoadHalves(halves);
}

MOESPLIT_INLINE F32 Widen(const Fp8* from) { return Fp8Over256(from) * 256.0f; }
MOESPLIT_INLINE F32 Widen(const HalvedFp8* from) { return Fp8Over256(from) * 128.0f; }

template <class Codes>
constexpr bool kSignedCodes = Codes::kMax > 127 && !kUnsignedBytes;

template <class Codes>
constexpr int kCodeOffset = kSignedCodes<Codes> ? 0 : Codes::kOffset;

// The inverse of SetPlane, for one quad.
template <int kWidth, int kShift>
MOESPLIT_INLINE U32 GetPlane(const Line* lines, int row, int quad) {
  constexpr int kQuadsPerLine = 8 / kWidth;
  const U32 packed = Load<U32>(lines[quad / kQuadsPerLine].rows + row);
  const int down = quad % kQuadsPerLine * kWidth - kShift;
  return (down >= 0 ? packed >> down : packed << -down) &
         (0x01010101u * ((1u << kWidth) - 1) << kShift);
}

// Four weights for each row, plus kCodeOffset.
template <int kBits, int kZero>
MOESPLIT_INLINE U32 Quad(const Planes<kBits, kZero>& codes, int row, int quad) {
  constexpr int kLow = Planes<kBits, kZero>::kLowBits, kHigh = kBits - kLow;
  U32 weights = GetPlane<kLow, 0>(codes.lines, row, quad);
  if constexpr (kHigh > 0) weights |= GetPlane<kHigh, kLow>(codes.lines + kLow, row, quad);
  return weights;
}

MOESPLIT_INLINE U32 Quad(const SignBits& codes, int row, int quad) {
  return GetPlane<1, 1>(codes.lines, row, quad);
}

MOESPLIT_INLINE U32 Quad(const Bytes& codes, int row, int quad) {
  return Load<U32>(codes.lines[quad].rows + row) ^ (0x01010101u * kCodeOffset<Bytes>);
}

MOESPLIT_INLINE U32 Quad(const SevenBits& codes, int row, int quad) {
  return Load<U32>(codes.lines[quad].rows + row);
}

template <class Table>
struct OffsetTable {
  uint8_t values[16];
  constexpr OffsetTable() {
    for (int i = 0; i < 16; ++i) values[i] = Table::kValues[i] + kCodeOffset<Table>;
  }
};

template <class Table>
MOESPLIT_INLINE U32 Quad(const Codebook<Table>& codes, int row, int quad) {
  static constexpr OffsetTable<Table> kTable;
  return Lookup(kTable.values, GetPlane<4, 0>(codes.lines, row, quad));
}

template <int kGroups>
MOESPLIT_INLINE I32 GroupValue(const BytePerGroup<kGroups>& groups, int row, int group) {
  return LoadSignedBytes(groups.values[group] + row);
}

template <int kGroups>
MOESPLIT_INLINE I32 GroupValue(const IntPerGroup<kGroups>& groups, int row, int group) {
  return Load<I32>(groups.values[group] + row);
}

template <int kGroups>
MOESPLIT_INLINE I32 GroupValue(const NibblePerGroup<kGroups>& groups, int row, int group) {
  return LoadSignedBytes(groups.values[group / 2] + row) >> (group % 2 * 4) & 15;
}

}  // namespace
}  // namespace moesplit
