// The sparse indexer's scores. Lanes are keys, as in attention.
#pragma once

#include "kernels.h"
#include "simd/attention.h"

namespace moesplit {
namespace {

template <int T>
void ScoreHeads(const IndexQuery& query, int first, const Half* keys, Prefetcher& ahead,
                float* scores) {
  constexpr int R = kVectors<T>;
  const std::byte* x[T];
  MOESPLIT_EACH(t, T) {
    x[t] = reinterpret_cast<const std::byte*>(query.values + (first + t) * query.dim);
  }
  for (int row = 0; row < kPageTokens; row += R * kLanes) {
    F32 totals[T][R] = {};
    AddBlocks(totals, reinterpret_cast<const HalfColumn*>(keys), query.dim, row, x, ahead);
    MOESPLIT_EACH(r, R) {
      F32 sum = Load<F32>(scores + row + r * kLanes);
      MOESPLIT_EACH(t, T)
      sum = Fma(Max(totals[t][r], Splat(query.floor)), Splat(query.weights[first + t]), sum);
      Store(scores + row + r * kLanes, sum);
    }
  }
}

void ScoreKeys(const IndexQuery& query, const Half* keys, const void* next_page, float* scores) {
  const int tiles = (query.heads + kTileQueries - 1) / kTileQueries;
  Prefetcher ahead(next_page, tiles);
  for (int i = 0; i < kPageTokens; ++i) scores[i] = 0;
  ForEachTile<kTileQueries>(0, query.heads, tiles, [&]<int T>(int first) {
    ScoreHeads<T>(query, first, keys, ahead, scores);
  });
}

}  // namespace
}  // namespace moesplit
