// Quantises activations. These are plain loops, shaped so that the compiler vectorises them.
#pragma once

#include "activations.h"

namespace moesplit {
namespace {

// Returns the scale, which is NaN or infinite if a value is: that carries the fault into the
// output.
template <int kCount>
MOESPLIT_INLINE float QuantizeBlock(const std::byte* __restrict from, int8_t* __restrict to) {
  int32_t top = 0;  // magnitudes order like their bits, with NaN above all
#pragma GCC unroll 1
  for (int i = 0; i < kCount; ++i) top = Max(top, Load<int32_t>(from + 4 * i) & 0x7FFFFFFF);
  const float largest = Load<float>(&top);
  const float inverse = largest > 1e-30f ? 127 / largest : 0;
  for (int i = 0; i < kCount; ++i) {
    // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
    const float rounded = Load<float>(from + 4 * i) * inverse + 0x1.8p23f;
    to[i] = static_cast<int8_t>(Load<int32_t>(&rounded));
  }
  return largest / 127;
}

template <int kCount>
MOESPLIT_INLINE int Sum(const int8_t* values) {
  int16_t sum = 0;
#pragma GCC unroll 1
  for (int i = 0; i < kCount; ++i) sum += values[i];
  return sum;
}

template <int kGroup>
MOESPLIT_INLINE void SumGroups(const ActivationForm& form, Quantized256& block) {
  for (int group = 0; group < 256 / kGroup; ++group) {
    const int sum = Sum<kGroup>(block.values + group * kGroup);
    if (form.sums) {
      block.sums[group] = static_cast<int16_t>(sum);
    } else {
      block.starts[group] = -form.offset * sum;
    }
  }
}

void Quantize(const ActivationForm& form, const std::byte* values, int columns, std::byte* out) {
  if (form.block == 1) {
    __builtin_memcpy(out, values, columns * sizeof(float));
  } else if (form.block == 32) {
    for (int b = 0; b < columns / 32; ++b) {
      Quantized32& block = reinterpret_cast<Quantized32*>(out)[b];
      block.scale = QuantizeBlock<32>(values + b * 32 * sizeof(float), block.values);
      if (form.sums) {
        block.total = block.scale * Sum<32>(block.values);
      } else if (form.group == 16) {
        for (int half = 0; half < 2; ++half) {
          block.starts[half] =
              static_cast<int16_t>(-form.offset * Sum<16>(block.values + 16 * half));
        }
      } else {
        block.start = -form.offset * Sum<32>(block.values);
      }
    }
  } else {
    for (int b = 0; b < columns / 256; ++b) {
      Quantized256& block = reinterpret_cast<Quantized256*>(out)[b];
      block.scale = QuantizeBlock<256>(values + b * 256 * sizeof(float), block.values);
      form.group == 16 ? SumGroups<16>(form, block) : SumGroups<32>(form, block);
    }
  }
}

}  // namespace
}  // namespace moesplit
