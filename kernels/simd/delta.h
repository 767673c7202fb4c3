// Gated DeltaNet, token by token. The chunked form would be no faster here, where a strip of the
// state stays in the first cache, and its bits would depend on where chunks are cut.
#pragma once

#include "kernels.h"
#include "simd/math.h"
#include "simd/tiles.h"

namespace moesplit {
namespace {

void Convolve(const float* const* inputs, const float* taps, size_t tap_stride, int count,
              const float* bias, int width, float length, float* out) {
  F32 squares = {};
  for (int i = 0; i < width; i += kLanes) {
    F32 sum = bias ? Load<F32>(bias + i) : F32{};
    for (int tap = 0; tap < count; ++tap) {
      sum = Fma(Load<F32>(inputs[tap] + i), Load<F32>(taps + tap * tap_stride + i), sum);
    }
    const F32 y = sum / (1.0f + Exp(-sum));
    squares = Fma(y, y, squares);
    Store(out + i, y);
  }
  if (length == 0) return;
  const float scale = length / __builtin_sqrtf(SumOfLanes(squares) + 1e-6f);
  for (int i = 0; i < width; ++i) out[i] *= scale;
}

// log(1 + y) is 2 atanh(y / (2 + y)), whose series converges quickly for y up to 1.
MOESPLIT_INLINE F32 Softplus(F32 x) {
  const F32 y = Exp(Min(x, -x)), s = y / (2.0f + y), square = s * s;
  F32 series = Splat(1.0f / 13);
  for (int odd = 11; odd > 0; odd -= 2) series = Fma(series, square, Splat(1.0f / odd));
  return Fma(2.0f * s, series, Max(F32{}, x));
}

void Decays(const float* logits, const float* biases, float scale, float bound, int width,
            float* out) {
  for (int i = 0; i < width; i += kLanes) {
    const F32 z = Load<F32>(logits + i) + Load<F32>(biases + i);
    const F32 log = bound < 0 ? bound / (1.0f + Exp(z * scale)) : Softplus(z) * scale;
    Store(out + i, log < -40.0f ? F32{} : Exp(log));  // subnormal numbers would be slow
  }
}

constexpr int kStripVectors = 2;  // with more, AVX2 runs out of registers

// What one token does to some columns of the state.
struct Update {
  const float *keys, *decays;
  F32 decay, change[kStripVectors];
};

// Applies the updates of one or two tokens, reads out for the last, and recalls for the next.
template <int kUpdates, bool kStores, bool kByRow>
MOESPLIT_INLINE void Sweep(const Update* updates, const float* from, float* to, int rows,
                           const float* queries, const float* next_keys, float* out,
                           F32 (&recalled)[kStripVectors]) {
  F32 sums[kStripVectors] = {};
  MOESPLIT_EACH(r, kStripVectors) recalled[r] = F32{};
#pragma GCC unroll 4
  for (int i = 0; i < rows; ++i, from += kPanelRows, to += kPanelRows) {
    // The next strip follows this one, and in decode it comes from main memory.
    if (kUpdates == 1 && kStores) Prefetcher(from + rows * kPanelRows, 1).Cover(sizeof(sums));
    F32 keys[kUpdates], decays[kUpdates];
    MOESPLIT_EACH(u, kUpdates) {
      keys[u] = Splat(updates[u].keys[i]);
      decays[u] = kByRow ? Splat(updates[u].decays[i]) : updates[u].decay;
    }
    const F32 query = Splat(queries[i]), next = Splat(next_keys[i]);
    MOESPLIT_EACH(r, kStripVectors) {
      F32 state = Load<F32>(from + r * kLanes);
      MOESPLIT_EACH(u, kUpdates)
      state = Fma(keys[u], updates[u].change[r], state * decays[u]);
      if (kStores) Store(to + r * kLanes, state);
      sums[r] = Fma(state, query, sums[r]);
      recalled[r] = Fma(state, next, recalled[r]);
    }
  }
  MOESPLIT_EACH(r, kStripVectors) Store(out + r * kLanes, sums[r]);
}

// Wide stores are slow, so every other token stores nothing and the next repeats its update.
template <bool kByRow>
void RecurStrip(const DeltaStrip& strip) {
  const float* const recalling = kByRow ? strip.decayed_keys : strip.keys;
  const int rows = strip.key_dim;
  for (int column = 0; column < kPanelRows; column += kStripVectors * kLanes) {
    const float* from = strip.from + column;
    float* const to = strip.to + column;
    F32 recalled[kStripVectors] = {};
    for (int i = 0; i < rows; ++i) {
      const F32 key = Splat(recalling[i]);
      Prefetcher(to + i * kPanelRows, 1).Cover(sizeof(recalled));
      MOESPLIT_EACH(r, kStripVectors) {
        recalled[r] = Fma(Load<F32>(from + i * kPanelRows + r * kLanes), key, recalled[r]);
      }
    }
    Update updates[2];
    const auto sweep = [&]<int kUpdates, bool kStores>(int t) {
      const size_t at = t * strip.stride;
      Update& update = updates[kUpdates - 1];
      update.keys = strip.keys + at;
      update.decays = kByRow ? strip.decays + at : nullptr;
      update.decay = Splat(strip.gates[t].decay);
      MOESPLIT_EACH(r, kStripVectors) {
        const F32 value = Load<F32>(strip.values + at + column + r * kLanes);
        update.change[r] = (value - recalled[r] * strip.gates[t].erased) * strip.gates[t].rate;
      }
      Sweep<kUpdates, kStores, kByRow>(updates, from, to, rows, strip.queries + at,
                                       recalling + at + (t + 1 < strip.tokens ? strip.stride : 0),
                                       strip.out + t * strip.out_stride + column, recalled);
    };
    int t = 0;
    for (; t + 2 <= strip.tokens; t += 2, from = to) {
      sweep.template operator()<1, false>(t);
      sweep.template operator()<2, true>(t + 1);
    }
    if (t < strip.tokens) sweep.template operator()<1, true>(t);
  }
}

void Recur(const DeltaStrip& strip) {
  strip.decays ? RecurStrip<true>(strip) : RecurStrip<false>(strip);
}

}  // namespace
}  // namespace moesplit
