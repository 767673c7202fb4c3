// GGUF types with one scale for 32 evenly spaced weights.
#pragma once

#include "formats/bits.h"
#include "layouts.h"

namespace moesplit::formats {

template <class Codes, class Scale>
struct ScaledNibbles {
  using Layout = Block32<Codes, Scale>;
  Scale scale;
  uint8_t nibbles[16];

  void Repack(Layout& out, int row) const {
    uint8_t codes[32];
    SplitNibbles(nibbles, codes);
    out.codes.Set(row, codes);
    out.scales[row] = scale;
  }
};

// value = scale * (code - 8).
struct Q4_0 : ScaledNibbles<Planes<4, 8>, Half> {
  static constexpr const char* kName = "Q4_0";
};
static_assert(sizeof(Q4_0) == 18);

// value = scale * code + bias.
struct Q4_1 {
  static constexpr const char* kName = "Q4_1";
  using Layout = Block32<Planes<4, 0>, Half, /*kBiased=*/true>;
  Half scale, bias;
  uint8_t nibbles[16];

  void Repack(Layout& out, int row) const {
    uint8_t codes[32];
    SplitNibbles(nibbles, codes);
    out.codes.Set(row, codes);
    out.scales[row] = scale;
    out.biases[row] = bias;
  }
};
static_assert(sizeof(Q4_1) == 20);

struct FiveBitCodes {
  uint8_t high_bits[4];
  uint8_t nibbles[16];

  template <class Codes>
  void Repack(Codes& out, int row) const {
    uint8_t codes[32];
    SplitNibbles(nibbles, codes);
    for (int i = 0; i < 32; ++i) codes[i] |= BitField<1>(high_bits, i) << 4;
    out.Set(row, codes);
  }
};

// value = scale * (code - 16).
struct Q5_0 {
  static constexpr const char* kName = "Q5_0";
  using Layout = Block32<Planes<5, 16>>;
  Half scale;
  FiveBitCodes codes;

  void Repack(Layout& out, int row) const {
    codes.Repack(out.codes, row);
    out.scales[row] = scale;
  }
};
static_assert(sizeof(Q5_0) == 22);

// value = scale * code + bias.
struct Q5_1 {
  static constexpr const char* kName = "Q5_1";
  using Layout = Block32<Planes<5, 0>, Half, /*kBiased=*/true>;
  Half scale, bias;
  FiveBitCodes codes;

  void Repack(Layout& out, int row) const {
    codes.Repack(out.codes, row);
    out.scales[row] = scale;
    out.biases[row] = bias;
  }
};
static_assert(sizeof(Q5_1) == 24);

// value = scale * signed byte.
struct Q8_0 {
  static constexpr const char* kName = "Q8_0";
  using Layout = Block32<Bytes>;
  Half scale;
  uint8_t codes[32];

  void Repack(Layout& out, int row) const {
    out.codes.Set(row, codes);
    out.scales[row] = scale;
  }
};
static_assert(sizeof(Q8_0) == 34);

}  // namespace moesplit::formats
