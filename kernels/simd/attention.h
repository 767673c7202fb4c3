// Attention over one span of pages. Both of its products are the F16 matmul loop: lanes are keys
// in the first and value dimensions in the second.
#pragma once

#include "kernels.h"
#include "simd/math.h"
#include "simd/matmul.h"
#include "simd/pages.h"

namespace moesplit {
namespace {

// Floats need no second set of accumulators, so AVX-512 has room for more queries than tokens.
// Eight also divides the usual numbers of heads. Twelve are no faster.
constexpr int kTileQueries = kLanes == 16 ? 8 : kTileTokens;

MOESPLIT_INLINE float* ValuesOf(PartialAttention* partial) {
  return reinterpret_cast<float*>(partial + 1);
}

// Turns scores[first, end) into unnormalised probabilities, which are zero where it may not look.
MOESPLIT_INLINE void Softmax(float* scores, int first, int end, float scale, const Query& query) {
  if (query.first >= query.end) {
    for (int i = first; i < end; ++i) scores[i] = 0;
    *query.out = {-kInfinity, 0};
    return;
  }
  for (int i = first; i < query.first; ++i) scores[i] = -kInfinity;
  for (int i = query.end; i < end; ++i) scores[i] = -kInfinity;
  F32 tops = Splat(-kInfinity), sums = {};
  for (int i = first; i < end; i += kLanes) tops = Max(tops, Load<F32>(scores + i));
  const float top = MaxOfLanes(tops);
  for (int i = first; i < end; i += kLanes) {
    const F32 weights = Exp((Load<F32>(scores + i) - top) * scale);
    Store(scores + i, weights);
    sums += weights;
  }
  query.out->max = top * scale;
  query.out->sum = SumOfLanes(sums);
}

template <int T>
[[gnu::noinline]] void AttendTile(const Span& span, const Query* queries) {
  constexpr int R = kVectors<T>;
  int first_page = kSpanPages, end_page = 0;
  MOESPLIT_EACH(t, T) {
    if (queries[t].first >= queries[t].end) continue;
    first_page = Min(first_page, queries[t].first / kPageTokens);
    end_page = Max(end_page, (queries[t].end + kPageTokens - 1) / kPageTokens);
  }
  const auto columns = [](const Half* page) { return reinterpret_cast<const HalfColumn*>(page); };

  const std::byte* x[T];
  alignas(64) float scores[T][kSpanTokens];
  for (int page = first_page; page < end_page; ++page) {
    const HalfColumn* keys = columns(span.keys[page]);
    Prefetcher values_ahead(span.values[page], 1);
    for (int row = 0; row < kPanelRows; row += R * kLanes) {
      F32 totals[T][R] = {};
      MOESPLIT_EACH(t, T) x[t] = reinterpret_cast<const std::byte*>(queries[t].values);
      AddBlocks(totals, keys, span.head_dim, row, x, values_ahead);
      MOESPLIT_EACH(t, T) x[t] = reinterpret_cast<const std::byte*>(queries[t].rotary);
      AddBlocks(totals, keys + span.head_dim, span.rotary_dim, row, x, values_ahead);
      MOESPLIT_EACH(t, T) MOESPLIT_EACH(r, R) {
        Store(scores[t] + page * kPageTokens + row + r * kLanes, totals[t][r]);
      }
    }
  }

  for (int t = 0; t < T; ++t) {
    Softmax(scores[t], first_page * kPageTokens, end_page * kPageTokens, span.scale, queries[t]);
  }

  for (int dim = 0; dim < span.padded_dim; dim += R * kLanes) {
    const int panel = dim / kPanelRows * kPanelRows;
    F32 totals[T][R] = {};
    for (int page = first_page; page < end_page; ++page) {
      Prefetcher keys_ahead(columns(span.keys[kSpanPages + page]) + panel, 1);
      MOESPLIT_EACH(t, T) x[t] = reinterpret_cast<const std::byte*>(scores[t] + page * kPageTokens);
      AddBlocks(totals, columns(span.values[page]) + panel, kPageTokens, dim - panel, x,
                keys_ahead);
    }
    MOESPLIT_EACH(t, T) MOESPLIT_EACH(r, R) {
      Store(ValuesOf(queries[t].out) + dim + r * kLanes, totals[t][r]);
    }
  }
}

void Attend(const Span& span, const Query* queries, int count) {
  const int tiles = (count + kTileQueries - 1) / kTileQueries;
  ForEachTile<kTileQueries>(0, count, tiles,
                            [&]<int T>(int first) { AttendTile<T>(span, queries + first); });
}

void Merge(PartialAttention* total, const PartialAttention* next, int padded_dim) {
  if (next->sum == 0) return;
  const float top = Max(total->max, next->max);
  const F32 keep = Exp(Splat(total->max - top)), gain = Exp(Splat(next->max - top));
  total->max = top;
  total->sum = total->sum * keep[0] + next->sum * gain[0];
  float* values = ValuesOf(total);
  const auto* more = reinterpret_cast<const float*>(next + 1);
  for (int i = 0; i < padded_dim; i += kLanes) {
    Store(values + i, Fma(Load<F32>(more + i), gain, Load<F32>(values + i) * keep));
  }
}

}  // namespace
}  // namespace moesplit
