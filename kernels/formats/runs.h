// GGUF types whose blocks are a few runs of 32 weights.
#pragma once

#include "formats/bits.h"
#include "formats/codebooks.h"
#include "layouts.h"

namespace moesplit::formats {

template <class Codes, int kBits, int kRuns>
struct ScaledFields {
  using Layout = BlockOfRuns<Codes, kRuns>;
  Half scale;
  uint8_t fields[kRuns][4 * kBits];

  void Repack(Layout& out, int row) const {
    for (int run = 0; run < kRuns; ++run) {
      uint8_t codes[32];
      for (int i = 0; i < 32; ++i) codes[i] = BitField<kBits>(fields[run], i);
      out.codes[run].Set(row, codes);
    }
    out.scales[0][row] = scale;
  }
};

// value = scale for a set bit, and -scale for a clear one.
struct Q1_0 : ScaledFields<SignBits, 1, 4> {
  static constexpr const char* kName = "Q1_0";
};
static_assert(sizeof(Q1_0) == 18);

// value = scale * (code - 1).
struct Q2_0 : ScaledFields<Planes<2, 1>, 2, 2> {
  static constexpr const char* kName = "Q2_0";
};
static_assert(sizeof(Q2_0) == 18);

// Four groups of 16 four-bit floats. A scale has no sign, and the code of NaN stands for 0.
struct NVFP4 {
  static constexpr const char* kName = "NVFP4";
  using Layout = BlockOfRuns<Codebook<Fp4>, 2, HalvedFp8, 4>;
  uint8_t scales[4];
  uint8_t nibbles[4][8];  // low halves: a group's weights 0-7; high: 8-15

  void Repack(Layout& out, int row) const {
    uint8_t codes[64];
    for (int group = 0; group < 4; ++group) {
      for (int i = 0; i < 8; ++i) {
        codes[16 * group + i] = nibbles[group][i] & 15;
        codes[16 * group + i + 8] = nibbles[group][i] >> 4;
      }
      out.scales[group][row] = HalvedFp8(scales[group] == 0x7F ? 0 : scales[group] & 0x7F);
    }
    out.codes[0].Set(row, codes);
    out.codes[1].Set(row, codes + 32);
  }
};
static_assert(sizeof(NVFP4) == 36);

}  // namespace moesplit::formats
