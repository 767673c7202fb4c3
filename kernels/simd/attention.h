// Attention over one span of pages. Both of its products are the F16 matmul loop: lanes are keys
// in the first and value dimensions in the second.
#pragma once

#include "kernels.h"
#include "simd/math.h"
#include "simd/matmul.h"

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

void StoreKeyValue(const float* key, const float* value, int head_dim, int slot, Half* page) {
  auto* columns = reinterpret_cast<HalfColumn*>(page);
  for (int first = 0; first < head_dim; first += kPanelRows) {
    const int count = Min(kPanelRows, head_dim - first);
    Half halves[kPanelRows];
    StoreFinite(halves, key + first, count);
    for (int i = 0; i < count; ++i) columns[first + i].rows[slot] = halves[i];
    StoreFinite(columns[head_dim + first + slot].rows, value + first, count);
  }
}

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
  const std::byte* x[T];
  MOESPLIT_EACH(t, T) {
    x[t] = reinterpret_cast<const std::byte*>(queries[t].values);
    if (queries[t].first >= queries[t].end) continue;
    first_page = Min(first_page, queries[t].first / kPageTokens);
    end_page = Max(end_page, (queries[t].end + kPageTokens - 1) / kPageTokens);
  }
  const auto columns = [&](int page) {
    return reinterpret_cast<const HalfColumn*>(span.pages[page]);
  };

  alignas(64) float scores[T][kSpanTokens];
  for (int page = first_page; page < end_page; ++page) {
    Prefetcher values_ahead(columns(page) + span.head_dim, 1);
    for (int row = 0; row < kPanelRows; row += R * kLanes) {
      F32 totals[T][R] = {};
      AddBlocks(totals, columns(page), span.head_dim, row, x, values_ahead);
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
      Prefetcher keys_ahead(columns(kSpanPages + page) + panel, 1);
      MOESPLIT_EACH(t, T) x[t] = reinterpret_cast<const std::byte*>(scores[t] + page * kPageTokens);
      AddBlocks(totals, columns(page) + span.head_dim + panel, kPageTokens, dim - panel, x,
                keys_ahead);
    }
    MOESPLIT_EACH(t, T) MOESPLIT_EACH(r, R) {
      Store(ValuesOf(queries[t].out) + dim + r * kLanes, totals[t][r]);
    }
  }
}

void Attend(const Span& span, const Query* queries, int count) {
  ForEachTile(0, count, TileCount(count),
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
