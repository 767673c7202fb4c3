// Operations on single rows of f32.
#pragma once

#include "kernels.h"
#include "simd/math.h"

namespace moesplit {
namespace {

void RmsNorm(const float* x, const float* weights, float epsilon, int width, float* out) {
  F32 squares = {};
  int i = 0;
  for (; i + kLanes <= width; i += kLanes)
    squares = Fma(Load<F32>(x + i), Load<F32>(x + i), squares);
  float sum = SumOfLanes(squares);
  for (; i < width; ++i) sum += x[i] * x[i];
  const float scale = 1 / __builtin_sqrtf(sum / width + epsilon);
  for (i = 0; i < width; ++i) out[i] = x[i] * scale * weights[i];
}

void Rotate(const float* __restrict x, const float* __restrict angles, int pairs, bool adjacent,
            float* __restrict out) {
  const auto turn = [&](int pair, int a, int b) {
    out[a] = x[a] * angles[pair] - x[b] * angles[pairs + pair];
    out[b] = x[b] * angles[pair] + x[a] * angles[pairs + pair];
  };
  if (adjacent) {
    for (int i = 0; i < pairs; ++i) turn(i, 2 * i, 2 * i + 1);
  } else {
    for (int i = 0; i < pairs; ++i) turn(i, i, i + pairs);
  }
}

void AddScaled(const float* x, const float* y, float scale, int width, float* out) {
  for (int i = 0; i < width; ++i) out[i] = x[i] + scale * y[i];
}

// Takes a last part of less than a vector one value at a time, which gives the same bits.
template <class Function>
MOESPLIT_INLINE void MapRow(const float* x, int width, float* out, Function function) {
  int i = 0;
  for (; i + kLanes <= width; i += kLanes) Store(out + i, function(Load<F32>(x + i)));
  for (; i < width; ++i) out[i] = function(Splat(x[i]))[0];
}

MOESPLIT_INLINE F32 Capped(F32 x, float cap) { return cap - 2 * cap / (1.0f + Exp(x * (2 / cap))); }

void SoftCap(const float* x, float cap, int width, float* out) {
  MapRow(x, width, out, [=](F32 y) { return Capped(y, cap); });
}

void Scale(const float* x, float factor, int width, float* out) {
  for (int i = 0; i < width; ++i) out[i] = x[i] * factor;
}

void Sigmoids(const float* x, float factor, int width, float* out) {
  MapRow(x, width, out, [=](F32 y) { return 1.0f / (1.0f + Exp(y * -factor)); });
}

float Dot(const float* x, const float* y, int width) {
  F32 sums = {};
  int i = 0;
  for (; i + kLanes <= width; i += kLanes) sums = Fma(Load<F32>(x + i), Load<F32>(y + i), sums);
  float sum = SumOfLanes(sums);
  for (; i < width; ++i) sum += x[i] * y[i];
  return sum;
}

// In this order, Min and Max pass a NaN on.
MOESPLIT_INLINE F32 Within(F32 x, float limit) { return Max(Splat(-limit), Min(Splat(limit), x)); }

MOESPLIT_INLINE F32 Gated(const Gating& gating, F32 g, F32 u) {
  F32 slope = g;
  switch (gating.activation) {
    case Activation::kSwiGlu:
      break;
    case Activation::kGeGlu:  // 1 + tanh(x) is 2 sigmoid(2x)
      slope = g * (1.59576912f + 0.0713548163f * g * g);
      break;
    case Activation::kGlu:
      g = Splat(1.0f);
      break;
    case Activation::kClampedSwiGlu:
      g = Min(Splat(7.0f), g);
      u = Within(u, 7) + 1.0f;
      slope = g * 1.702f;
      break;
    case Activation::kLimitedSwiGlu:
      slope = g = Min(Splat(gating.gate_limit), g);
      u = Within(u, gating.up_limit);
      break;
    case Activation::kSitu:
      g = Capped(g, gating.gate_limit);
      u = gating.up_limit > 0 ? Capped(u, gating.up_limit) : u;
      break;
    case Activation::kSquaredRelu:
      return Max(F32{}, u) * u;
  }
  return g / (1.0f + Exp(-slope)) * u;
}

void Activate(const Gating& shared, const float* gate, const float* up, int count, float* out,
              size_t out_stride) {
  const Gating gating = shared;  // a copy can live in registers
  for (int i = 0; i < count; ++i, gate += kPanelRows, up += kPanelRows, out += out_stride) {
    for (int r = 0; r < kPanelRows; r += kLanes) {
      Store(out + r, Gated(gating, Load<F32>(gate + r), Load<F32>(up + r)));
    }
  }
}

// `width` is a multiple of 16.
void PoolRows(const PooledRow* rows, int count, int width, float* out) {
  for (int i = 0; i < width; i += kLanes) {
    const auto logit = [&](const PooledRow& row) {
      return row.logits ? Load<F32>(row.logits + i) + Load<F32>(row.biases + i) : F32{};
    };
    F32 top = Splat(-kInfinity), sum = {}, total = {};
    for (int r = 0; r < count; ++r) top = Max(top, logit(rows[r]));
    for (int r = 0; r < count; ++r) {
      const F32 weight = Exp(logit(rows[r]) - top);
      sum += weight;
      total = Fma(weight, Load<F32>(rows[r].values + i), total);
    }
    Store(out + i, total / sum);
  }
}

void AddBias(const float* __restrict bias, int count, float* __restrict values) {
  for (int i = 0; i < count; ++i, values += kPanelRows) {
    for (int r = 0; r < kPanelRows; ++r) values[r] += bias[r];
  }
}

void AddWeighted(const float* __restrict values, const float* __restrict weights,
                 const int32_t* __restrict ids, int count, double* __restrict sums) {
  for (int i = 0; i < count; ++i, values += kPanelRows) {
    double* row = sums + static_cast<size_t>(ids[i]) * kPanelRows;
    for (int r = 0; r < kPanelRows; ++r) row[r] += weights[i] * values[r];
  }
}

}  // namespace
}  // namespace moesplit
