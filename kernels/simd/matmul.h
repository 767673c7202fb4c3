// One matmul loop for each layout. Each unpacks a vector of weights once for all of a tile's
// tokens.
#pragma once

#include "kernels.h"
#include "simd/tiles.h"
#include "simd/unpack.h"

namespace moesplit {
namespace {

// sums += quads [first, first + kQuads) of `codes` · the activations at x[t] + offset.
template <int kQuads, int T, int R, class Codes>
MOESPLIT_INLINE void AddQuads(I32 (&sums)[T][R], const Codes& codes, int row, int first,
                              const std::byte* const (&x)[T], size_t offset) {
  MOESPLIT_EACH(i, kQuads) {
    U32 weights[R];
    MOESPLIT_EACH(r, R) weights[r] = Quad(codes, row + r * kLanes, first + i);
    MOESPLIT_EACH(t, T) {
      const I32 four = Splat(Load<int32_t>(x[t] + offset + 4 * (first + i)));
      MOESPLIT_EACH(r, R) sums[t][r] = Dot4<kSignedCodes<Codes>>(sums[t][r], weights[r], four);
    }
  }
}

// The same, in stretches short enough that sums of int16 cannot overflow.
template <int kQuads, int T, int R, class Codes>
MOESPLIT_INLINE void AddGroup(I32 (&sums)[T][R], const Codes& codes, int row, int first,
                              const std::byte* const (&x)[T], size_t offset) {
  if constexpr (kNarrowSums) {
    constexpr int kSafe = 32767 / (2 * 127 * Min(Codes::kMax, 128));
    constexpr int kStretch = Min(kQuads, kSafe >= 8 ? 8 : kSafe >= 4 ? 4 : kSafe >= 2 ? 2 : 1);
    MOESPLIT_EACH(i, kQuads / kStretch) {
      I32 narrow[T][R] = {};
      AddQuads<kStretch>(narrow, codes, row, first + i * kStretch, x, offset);
      MOESPLIT_EACH(t, T) MOESPLIT_EACH(r, R) sums[t][r] += WidenSums(narrow[t][r]);
    }
  } else {
    AddQuads<kQuads>(sums, codes, row, first, x, offset);
  }
}

// Each AddBlocks adds `count` blocks, from row `row` on, times the activations x[t], to `totals`.

template <int T, int R, class Scalar>
MOESPLIT_INLINE void AddBlocks(F32 (&totals)[T][R], const FloatColumn<Scalar>* columns, int count,
                               int row, const std::byte* const (&x)[T], Prefetcher& ahead) {
#pragma GCC unroll 2
  for (size_t c = 0; c < static_cast<size_t>(count); ++c) {
    ahead.Cover(sizeof(Scalar) * R * kLanes);
    F32 weights[R];
    MOESPLIT_EACH(r, R) weights[r] = Widen(columns[c].rows + row + r * kLanes);
    MOESPLIT_EACH(t, T) {
      const F32 value = Splat(Load<float>(x[t] + c * sizeof(float)));
      MOESPLIT_EACH(r, R) totals[t][r] = Fma(weights[r], value, totals[t][r]);
    }
  }
}

template <int T, int R, class Codes, class Scale, bool kBiased>
MOESPLIT_INLINE void AddBlocks(F32 (&totals)[T][R], const Block32<Codes, Scale, kBiased>* blocks,
                               int count, int row, const std::byte* const (&x)[T],
                               Prefetcher& ahead) {
  for (int b = 0; b < count; ++b) {
    const auto& block = blocks[b];
    const size_t offset = b * sizeof(Quantized32);
    const auto input = [&](int t) { return reinterpret_cast<const Quantized32*>(x[t] + offset); };
    ahead.Cover(sizeof(block) * R * kLanes / kPanelRows);

    I32 sums[T][R];
    MOESPLIT_EACH(t, T) MOESPLIT_EACH(r, R) {
      sums[t][r] = kCodeOffset<Codes> ? Splat(input(t)->start) : I32{};
    }
    AddGroup<8>(sums, block.codes, row, 0, x, offset);

    MOESPLIT_EACH(r, R) {
      const F32 scales = Widen(block.scales + row + r * kLanes);
      MOESPLIT_EACH(t, T) {
        totals[t][r] = Fma(ToFloat(sums[t][r]), scales * input(t)->scale, totals[t][r]);
      }
      if constexpr (kBiased) {
        const F32 biases = Widen(block.biases + row + r * kLanes);
        MOESPLIT_EACH(t, T) totals[t][r] = Fma(biases, Splat(input(t)->total), totals[t][r]);
      }
    }
  }
}

template <int T, int R, class Codes, int kRuns, class Scale, int kScales>
MOESPLIT_INLINE void AddBlocks(F32 (&totals)[T][R],
                               const BlockOfRuns<Codes, kRuns, Scale, kScales>* blocks, int count,
                               int row, const std::byte* const (&x)[T], Prefetcher& ahead) {
  constexpr int kGroups = 32 / BlockOfRuns<Codes, kRuns, Scale, kScales>::kGroup;  // in a run
  for (int b = 0; b < count; ++b) {
    const auto& block = blocks[b];
    ahead.Cover(sizeof(block) * R * kLanes / kPanelRows);
#pragma GCC unroll 1
    for (int run = 0; run < kRuns; ++run) {
      const size_t offset = (b * kRuns + run) * sizeof(Quantized32);
      const auto input = [&](int t) { return reinterpret_cast<const Quantized32*>(x[t] + offset); };
      MOESPLIT_EACH(group, kGroups) {
        I32 sums[T][R];
        MOESPLIT_EACH(t, T) MOESPLIT_EACH(r, R) {
          sums[t][r] = Splat(kGroups == 1 ? input(t)->start : int32_t{input(t)->starts[group]});
        }
        AddGroup<8 / kGroups>(sums, block.codes[run], row, group * 8 / kGroups, x, offset);
        MOESPLIT_EACH(r, R) {
          const Scale* own = block.scales[kScales == 1 ? 0 : run * kGroups + group];
          const F32 scales = Widen(own + row + r * kLanes);
          MOESPLIT_EACH(t, T) {
            totals[t][r] = Fma(ToFloat(sums[t][r]), scales * input(t)->scale, totals[t][r]);
          }
        }
      }
    }
  }
}

// Group scales are applied in floats, since Intel's integer products take twice as long.
template <int T, int R, class Codes, class PerGroup, bool kMins, class Scale>
MOESPLIT_INLINE void AddBlocks(F32 (&totals)[T][R],
                               const Block256<Codes, PerGroup, kMins, Scale>* blocks, int count,
                               int row, const std::byte* const (&x)[T], Prefetcher& ahead) {
  constexpr int kGroupsPerRun = PerGroup::kCount / 8, kQuads = 8 / kGroupsPerRun;
  constexpr int kPassBytes = sizeof(*blocks) * R * kLanes / kPanelRows;
  constexpr int kRunBytes = kPassBytes / 8 / 64 * 64;
  for (int b = 0; b < count; ++b) {
    const auto& block = blocks[b];
    const size_t offset = b * sizeof(Quantized256);
    const auto input = [&](int t) { return reinterpret_cast<const Quantized256*>(x[t] + offset); };

    F32 scaled[T][R] = {};
#pragma GCC unroll 1
    for (int run = 0; run < 8; ++run) {
      ahead.Cover(kRunBytes);
      MOESPLIT_EACH(part, kGroupsPerRun) {
        const int group = run * kGroupsPerRun + part;
        I32 sums[T][R];
        MOESPLIT_EACH(t, T) MOESPLIT_EACH(r, R) {
          sums[t][r] = kCodeOffset<Codes> ? Splat(input(t)->starts[group]) : I32{};
        }
        AddGroup<kQuads>(sums, block.codes[run], row, part * kQuads, x, offset + run * 32);
        MOESPLIT_EACH(r, R) {
          const F32 scales = ToFloat(GroupValue(block.group_scales, row + r * kLanes, group));
          MOESPLIT_EACH(t, T) scaled[t][r] = Fma(ToFloat(sums[t][r]), scales, scaled[t][r]);
        }
      }
    }
    ahead.Cover(kPassBytes - 8 * kRunBytes);

    MOESPLIT_EACH(r, R) {
      const int lane = row + r * kLanes;
      F32 values[T];
      MOESPLIT_EACH(t, T) values[t] = scaled[t][r] * Widen(block.scales + lane);
      if constexpr (kMins) {
        I32 mins[T] = {};
        MOESPLIT_EACH(pair, PerGroup::kCount / 2) {
          const I32 two = GroupValue(block.group_mins, lane, 2 * pair) |
                          GroupValue(block.group_mins, lane, 2 * pair + 1) << 16;
          MOESPLIT_EACH(t, T) {
            mins[t] = Dot2(mins[t], two, Splat(Load<int32_t>(input(t)->sums + 2 * pair)));
          }
        }
        const F32 min_scales = -Widen(block.min_scales + lane);
        MOESPLIT_EACH(t, T) values[t] = Fma(ToFloat(mins[t]), min_scales, values[t]);
      }
      MOESPLIT_EACH(t, T) totals[t][r] = Fma(values[t], Splat(input(t)->scale), totals[t][r]);
    }
  }
}

// With `resume`, goes on from the totals that an earlier call left in `out`.
template <class Layout, int T>
[[gnu::noinline]] void MultiplyTile(const PanelProduct& job, int first, bool resume,
                                    Prefetcher& shared) {
  constexpr int R = kVectors<T>;
  Prefetcher ahead = shared;  // copies can live in registers
  const size_t stride = job.out_stride;
  float* const out = job.out + first * stride;
  const std::byte* x[T];
  MOESPLIT_EACH(t, T) x[t] = job.inputs + job.ids[first + t] * job.input_bytes;
#pragma GCC unroll 1
  for (int row = 0; row < kPanelRows; row += R * kLanes) {
    F32 totals[T][R];
    MOESPLIT_EACH(t, T) MOESPLIT_EACH(r, R) {
      totals[t][r] = resume ? Load<F32>(out + t * stride + row + r * kLanes) : F32{};
    }
    AddBlocks(totals, reinterpret_cast<const Layout*>(job.panel), job.columns / Layout::kColumns,
              row, x, ahead);
    MOESPLIT_EACH(t, T)
    MOESPLIT_EACH(r, R) Store(out + t * stride + row + r * kLanes, totals[t][r]);
  }
  shared = ahead;
}

template <class Layout>
MOESPLIT_INLINE void MultiplyTiles(const PanelProduct& job, bool resume, Prefetcher ahead) {
  ForEachTile(0, job.count, TileCount(job.count),
              [&]<int T>(int first) { MultiplyTile<Layout, T>(job, first, resume, ahead); });
}

// The next panel is fetched evenly over all of this one's tiles, so memory never waits for
// arithmetic nor arithmetic for memory.
template <class Layout>
void Multiply(const PanelProduct& job) {
  MultiplyTiles<Layout>(job, false, Prefetcher(job.next_panel, TileCount(job.count)));
}

template <class Scalar>
constexpr ActivationForm FormFor(const FloatColumn<Scalar>*) {
  return {1, 1, 0, false};
}

template <class Codes, class Scale, bool kBiased>
constexpr ActivationForm FormFor(const Block32<Codes, Scale, kBiased>*) {
  return {32, 32, kCodeOffset<Codes>, kBiased};
}

template <class Codes, int kRuns, class Scale, int kScales>
constexpr ActivationForm FormFor(const BlockOfRuns<Codes, kRuns, Scale, kScales>*) {
  return {32, BlockOfRuns<Codes, kRuns, Scale, kScales>::kGroup, kCodeOffset<Codes>, false};
}

template <class Codes, class PerGroup, bool kMins, class Scale>
constexpr ActivationForm FormFor(const Block256<Codes, PerGroup, kMins, Scale>*) {
  return {256, 256 / PerGroup::kCount, kCodeOffset<Codes>, kMins};
}

}  // namespace
}  // namespace moesplit
