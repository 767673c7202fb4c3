// Writes and rearranges KV pages, whose layout kernels.h gives.
#pragma once

#include "kernels.h"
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

void KeysToValues(const Half* keys, int padded_dim, Half* values) {
  for (int dim = 0; dim < padded_dim; dim += 8) {
    const int panel = dim / kPanelRows * kPanelRows;
    Prefetcher(keys + (dim + kPanelRows) * kPageTokens, 1).Cover(8 * sizeof(HalfColumn));
    for (int slot = 0; slot < kPageTokens; slot += 8) {
      TransposeEight(keys + dim * kPageTokens + slot,
                     values + (panel + slot) * kPanelRows + dim - panel);
    }
  }
}

}  // namespace
}  // namespace moesplit
