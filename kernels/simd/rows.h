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

void SoftCap(const float* x, float cap, int width, float* out) {
  const auto capped = [=](F32 y) { return cap - 2 * cap / (1.0f + Exp(y * (2 / cap))); };
  int i = 0;
  for (; i + kLanes <= width; i += kLanes) Store(out + i, capped(Load<F32>(x + i)));
  for (; i < width; ++i) out[i] = capped(Splat(x[i]))[0];
}

void Activate(Activation kind, const float* gate, const float* up, int count, float* out,
              size_t out_stride) {
  for (int i = 0; i < count; ++i, gate += kPanelRows, up += kPanelRows, out += out_stride) {
    for (int r = 0; r < kPanelRows; r += kLanes) {
      F32 g = Load<F32>(gate + r), u = Load<F32>(up + r), slope = g;
      if (kind == Activation::kClampedSwiGlu) {  // in this order, Min and Max pass a NaN on
        g = Min(Splat(7.0f), g);
        u = Max(Splat(-7.0f), Min(Splat(7.0f), u)) + 1.0f;
        slope = g * 1.702f;
      } else if (kind == Activation::kGeGlu) {  // 1 + tanh(x) is 2 sigmoid(2x)
        slope = g * (1.59576912f + 0.0713548163f * g * g);
      } else if (kind == Activation::kGlu) {
        g = Splat(1.0f);
      }
      Store(out + r, g / (1.0f + Exp(-slope)) * u);
    }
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
