// Writes and rearranges KV pages, whose layout kernels.h gives.
#pragma once

#include "kernels.h"
#include "simd/math.h"
#include "simd/tiles.h"

namespace moesplit {
namespace {

using HalfColumn = FloatColumn<Half>;

// Only finite numbers enter the cache. A masked key then adds exactly zero whatever its slot holds,
// so neither a faulty token nor an earlier request can reach others.
MOESPLIT_INLINE void StoreFinite(Half* to, const float* from, int count) {
  float padded[kPanelRows] = {};
  if (count < kPanelRows) {
    __builtin_memcpy(padded, from, count * sizeof(float));
    from = padded;
  }
  for (int i = 0; i < kPanelRows; i += kLanes) {
    const F32 x = Load<F32>(from + i);
    StoreHalves(to + i, x == x ? Min(Max(x, Splat(-65504.0f)), Splat(65504.0f)) : F32{});
  }
}

void StoreKey(const float* key, int dim, int slot, Half* keys) {
  for (int first = 0; first < dim; first += kPanelRows) {
    const int count = Min(kPanelRows, dim - first);
    Half halves[kPanelRows];
    StoreFinite(halves, key + first, count);
    for (int i = 0; i < count; ++i) keys[(first + i) * kPageTokens + slot] = halves[i];
  }
}

void StoreValue(const float* value, int dim, int slot, Half* values) {
  for (int first = 0; first < dim; first += kPanelRows) {
    StoreFinite(values + (first + slot) * kPanelRows, value + first, Min(kPanelRows, dim - first));
  }
}

void StoreBytes(const float* values, int dim, int slot, bool as_key, ByteTile* tile) {
  constexpr int kRun = kPanelRows / kLanes;
  for (int first = 0; first < dim; first += kPanelRows, ++tile) {
    Half halves[kPanelRows], scales[kLanes];
    StoreFinite(halves, values + first, Min(kPanelRows, dim - first));
    F32 x[kRun], tops = {};
    MOESPLIT_EACH(r, kRun) {
      x[r] = LoadHalves(halves + r * kLanes);
      tops = Max(tops, Max(x[r], -x[r]));
    }
    // 127 times a larger scale would not be finite in f16.
    StoreHalves(scales, Splat(Min(MaxOfLanes(tops) / 127, 515.5f)));
    tile->scales[slot] = scales[0];
    const float scale = LoadHalves(scales)[0], inverse = scale > 0 ? 1 / scale : 0;
    MOESPLIT_EACH(r, kRun) {
      const F32 codes = Max(Min(x[r] * inverse, Splat(127.0f)), Splat(-127.0f));
      const I32 rounded = I32(codes + 0x1.8p23f);  // in the low bits
      for (int lane = 0; lane < kLanes; ++lane) {
        const int i = r * kLanes + lane;
        (as_key ? tile->codes[i][slot] : tile->codes[slot][i]) = static_cast<int8_t>(rounded[lane]);
      }
    }
  }
}

void WidenBytes(const ByteTile* tile, int dim, bool as_keys, Half* out) {
  for (int first = 0; first < dim; first += kPanelRows, ++tile) {
    Prefetcher(tile + 1, 1).Cover(sizeof(ByteTile));
    float scales[kPageTokens];
    for (int i = 0; i < kPageTokens; i += kLanes) Store(scales + i, LoadHalves(tile->scales + i));
    for (int row = 0; row < Min(kPanelRows, dim - first); ++row, out += kPageTokens) {
      MOESPLIT_EACH(r, kPageTokens / kLanes) {
        const F32 scale = as_keys ? Load<F32>(scales + r * kLanes) : Splat(scales[row]);
        StoreHalves(out + r * kLanes,
                    ToFloat(LoadSignedBytes(&tile->codes[row][r * kLanes])) * scale);
      }
    }
  }
}

// Three rounds of interleaving, which every instruction set has for 16 bytes.
MOESPLIT_INLINE void TransposeEight(const Half* from, Half* to) {
  using Eight = uint16_t __attribute__((vector_size(16)));
  Eight rows[8];
  MOESPLIT_EACH(i, 8) rows[i] = Load<Eight>(from + i * kPanelRows);
  MOESPLIT_EACH(round, 3) {
    Eight mixed[8];
    MOESPLIT_EACH(i, 4) {
      mixed[2 * i] = __builtin_shufflevector(rows[i], rows[i + 4], 0, 8, 1, 9, 2, 10, 3, 11);
      mixed[2 * i + 1] = __builtin_shufflevector(rows[i], rows[i + 4], 4, 12, 5, 13, 6, 14, 7, 15);
    }
    MOESPLIT_EACH(i, 8) rows[i] = mixed[i];
  }
  MOESPLIT_EACH(i, 8) Store(to + i * kPanelRows, rows[i]);
}

void TransposePage(const Half* from, int padded_dim, Half* to) {
  for (int dim = 0; dim < padded_dim; dim += 8) {
    const int panel = dim / kPanelRows * kPanelRows;
    Prefetcher(from + (dim + kPanelRows) * kPageTokens, 1).Cover(8 * sizeof(HalfColumn));
    for (int slot = 0; slot < kPageTokens; slot += 8) {
      TransposeEight(from + dim * kPageTokens + slot,
                     to + (panel + slot) * kPanelRows + dim - panel);
    }
  }
}

}  // namespace
}  // namespace moesplit
