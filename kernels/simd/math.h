// The exponential, and reductions across lanes in a fixed order.
#pragma once

namespace moesplit {
namespace {

constexpr float kInfinity = __builtin_inff();

// Within 3e-7 of e^x. It is exactly 0 below -87 and exactly 1 at 0, and stays finite above 88.
MOESPLIT_INLINE F32 Exp(F32 x) {
  const F32 clamped = Min(Splat(88.0f), x);
  const F32 shifted = Fma(clamped, Splat(1.44269504f), Splat(0x1.8p23f));  // n in the low bits
  const F32 n = shifted - 0x1.8p23f;
  // ln 2 in two parts, of which the first multiplies exactly.
  const F32 r = Fma(n, Splat(2.12194440e-4f), Fma(n, Splat(-0.693359375f), clamped));
  F32 series = Fma(Splat(1.0f / 720), r, Splat(1.0f / 120));
  series = Fma(series, r, Splat(1.0f / 24));
  series = Fma(series, r, Splat(1.0f / 6));
  series = Fma(series, r, Splat(0.5f));
  series = Fma(series, r, Splat(1.0f));
  series = Fma(series, r, Splat(1.0f));
  return x < -87.0f ? F32{} : series * F32((U32(shifted) + 127) << 23);
}

template <int kStep = kLanes / 2, class Combine>
MOESPLIT_INLINE float Reduce(F32 values, Combine combine) {
  if constexpr (kStep == 0) {
    return values[0];
  } else {
    F32 swapped;
    MOESPLIT_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) swapped[lane] = values[lane ^ kStep];
    return Reduce<kStep / 2>(combine(values, swapped), combine);
  }
}

MOESPLIT_INLINE float SumOfLanes(F32 values) {
  return Reduce(values, [](F32 a, F32 b) { return a + b; });
}

MOESPLIT_INLINE float MaxOfLanes(F32 values) {
  return Reduce(values, [](F32 a, F32 b) { return Max(a, b); });
}

}  // namespace
}  // namespace moesplit
