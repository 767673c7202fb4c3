// Activations in the forms that the matmul kernels read. Each token is quantised alone, and in the
// same way at every batch size.
#pragma once

#include <cstddef>
#include <cstdint>

namespace moesplit {

// Faces a Block32. Activations stay within ±127.
struct Quantized32 {
  int8_t values[32];
  float scale;
  union {
    int32_t start;      // -offset * sum of values: an accumulator that starts here loses the offset
    int16_t starts[2];  // the same, for each half
    float total;        // scale * sum of values, for weights with a bias
  };
};

// Faces a Block256.
struct Quantized256 {
  int8_t values[256];
  float scale;
  union {
    int32_t starts[16];  // as above, for each group
    int16_t sums[16];    // for weights with mins
  };
};

// What a weight layout needs of its input. Matrices whose forms are equal can share one.
struct ActivationForm {
  int block;   // columns that share a scale: 32 or 256; 1 leaves the values f32
  int group;   // columns that share a sum
  int offset;  // what the kernel adds to every weight
  bool sums;   // plain sums are wanted instead of starts

  bool operator==(const ActivationForm&) const = default;

  size_t Bytes(int columns) const {
    const size_t each = block == 1    ? sizeof(float)
                        : block == 32 ? sizeof(Quantized32)
                                      : sizeof(Quantized256);
    return columns / block * each;
  }
};

}  // namespace moesplit
