// Gated DeltaNet, token by token. The chunked form would be no faster here, where a strip of the
// state stays in the first cache, and its bits would depend on where chunks are cut.
#pragma once

#include "kernels.h"
#include "simd/math.h"
#include "simd/tiles.h"

namespace moesplit {
namespace {

void Convolve(const float* const* inputs, const float* taps, size_t tap_stride, int count,
              int width, float length, float* out) {
  F32 squares = {};
  for (int i = 0; i < width; i += kLanes) {
    F32 sum = {};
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

// One pass over the state for each token: it updates, reads out, and recalls for the next token.
// Two vectors give four chains of sums, which hide their latency behind the eight products.
void Recur(const DeltaStrip& strip) {
  constexpr int R = 2;
  const int rows = strip.key_dim;
  constexpr int kPassBytes = R * kLanes * sizeof(float);
  Prefetcher target_ahead(strip.to, kPassBytes < 64 ? 64 / kPassBytes : 1);
  for (int column = 0; column < kPanelRows; column += R * kLanes) {
    const float* from = strip.from + column;
    float* to = strip.to + column;
    F32 recalled[R] = {};
    for (int i = 0; i < rows; ++i) {
      target_ahead.Cover(kPassBytes);
      const F32 key = Splat(strip.keys[i]);
      MOESPLIT_EACH(r, R) {
        recalled[r] = Fma(Load<F32>(from + i * kPanelRows + r * kLanes), key, recalled[r]);
      }
    }
    for (int t = 0; t < strip.tokens; ++t, from = to) {
      const float *queries = strip.queries + t * strip.stride,
                  *keys = strip.keys + t * strip.stride;
      const float* next_keys = t + 1 < strip.tokens ? keys + strip.stride : keys;
      const F32 decay = Splat(strip.gates[t].decay);
      F32 change[R], out[R] = {};
      MOESPLIT_EACH(r, R) {
        const F32 value = Load<F32>(strip.values + t * strip.stride + column + r * kLanes);
        change[r] = (value - recalled[r] * decay) * strip.gates[t].rate;
        recalled[r] = F32{};
      }
      const auto pass = [&](auto ahead) {
#pragma GCC unroll 4
        for (int i = 0; i < rows; ++i) {
          ahead(i);
          const F32 key = Splat(keys[i]), query = Splat(queries[i]), next = Splat(next_keys[i]);
          MOESPLIT_EACH(r, R) {
            const int at = i * kPanelRows + r * kLanes;
            const F32 state = Fma(key, change[r], Load<F32>(from + at) * decay);
            Store(to + at, state);
            out[r] = Fma(state, query, out[r]);
            recalled[r] = Fma(state, next, recalled[r]);
          }
        }
      };
      if (t > 0) {
        pass([](int) {});
      } else {  // the next strip follows this one, and in decode it comes from main memory
        pass([&](int i) { Prefetcher(from + (rows + i) * kPanelRows, 1).Cover(kPassBytes); });
      }
      MOESPLIT_EACH(r, R) Store(strip.out + t * strip.out_stride + column + r * kLanes, out[r]);
    }
  }
}

}  // namespace
}  // namespace moesplit
