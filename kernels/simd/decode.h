// Turns a panel back into f32, for the rows of an embedding table.
#pragma once

#include "simd/grids.h"
#include "simd/unpack.h"

namespace moesplit {
namespace {

using DecodedColumn = FloatColumn<float>;

template <class Codes>
MOESPLIT_INLINE void DecodeQuad(const Codes& codes, int row, int quad, F32 scale, F32 bias,
                                DecodedColumn* out) {
  const U32 bytes = Quad(codes, row, quad);
  MOESPLIT_EACH(i, 4) {
    const I32 weight = kSignedCodes<Codes> ? I32(bytes << (24 - 8 * i)) >> 24
                                           : I32(bytes >> 8 * i & 255) - kCodeOffset<Codes>;
    Store(out[4 * quad + i].rows + row, ToFloat(weight) * scale + bias);
  }
}

template <class Scalar>
void DecodeBlock(const FloatColumn<Scalar>& column, const uint16_t*, int row, DecodedColumn* out) {
  Store(out->rows + row, Widen(column.rows + row));
}

template <class Codes, class Scale, bool kBiased>
void DecodeBlock(const Block32<Codes, Scale, kBiased>& block, const uint16_t*, int row,
                 DecodedColumn* out) {
  F32 bias = {};
  if constexpr (kBiased) bias = Widen(block.biases + row);
  for (int quad = 0; quad < 8; ++quad) {
    DecodeQuad(block.codes, row, quad, Widen(block.scales + row), bias, out);
  }
}

template <class Codes, int kRuns, class Scale, int kScales>
void DecodeBlock(const BlockOfRuns<Codes, kRuns, Scale, kScales>& block, const uint16_t*, int row,
                 DecodedColumn* out) {
  for (int quad = 0; quad < 8 * kRuns; ++quad) {
    const F32 scale = Widen(block.scales[quad * kScales / (8 * kRuns)] + row);
    DecodeQuad(block.codes[quad / 8], row, quad % 8, scale, F32{}, out + quad / 8 * 32);
  }
}

template <class Codes, class PerGroup, bool kMins, class Scale>
void DecodeBlock(const Block256<Codes, PerGroup, kMins, Scale>& block, const uint16_t*, int row,
                 DecodedColumn* out) {
  for (int quad = 0; quad < 64; ++quad) {
    const int group = quad * PerGroup::kCount / 64;
    const F32 scale =
        Widen(block.scales + row) * ToFloat(GroupValue(block.group_scales, row, group));
    F32 bias = {};
    if constexpr (kMins) {
      bias = -Widen(block.min_scales + row) * ToFloat(GroupValue(block.group_mins, row, group));
    }
    DecodeQuad(block.codes[quad / 8], row, quad % 8, scale, bias, out + quad / 8 * 32);
  }
}

template <class Grid>
void DecodeBlock(const GridBlock<Grid>& block, const uint16_t* table, int row, DecodedColumn* out) {
  typename GridBlock<Grid>::Expanded expanded;
  for (int run = 0; run < 8; ++run) ExpandRun(block, table, run, row, expanded);
  Store(expanded.scales + row, Widen(block.scales + row) * Grid::kFactor);
  DecodeBlock(expanded, table, row, out);
}

template <class Layout>
void Decode(const std::byte* blocks, const uint16_t* grid, int columns, int rows,
            DecodedColumn* out) {
  for (int b = 0; b < columns / Layout::kColumns; ++b) {
    for (int row = 0; row < rows; row += kLanes) {
      DecodeBlock(reinterpret_cast<const Layout*>(blocks)[b], grid, row,
                  out + b * Layout::kColumns);
    }
  }
}

}  // namespace
}  // namespace moesplit
