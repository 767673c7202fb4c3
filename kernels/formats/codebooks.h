// GGUF types whose four-bit codes index sixteen unevenly spaced weights.
#pragma once

#include "formats/bits.h"
#include "formats/blocks32.h"
#include "layouts.h"

namespace moesplit::formats {

struct NonLinear {
  static constexpr int kOffset = 128, kMax = 255;
  static constexpr int8_t kValues[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                         1,    13,   25,  38,  53,  69,  89,  113};
};

// Twice the four-bit floats, which makes them integers. Their scales have the matching half.
struct Fp4 {
  static constexpr int kOffset = 12, kMax = 24;
  static constexpr int8_t kValues[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
};

struct IQ4_NL : ScaledNibbles<Codebook<NonLinear>, Half> {
  static constexpr const char* kName = "IQ4_NL";
};
static_assert(sizeof(IQ4_NL) == 18);

struct MXFP4 : ScaledNibbles<Codebook<Fp4>, Exponent> {
  static constexpr const char* kName = "MXFP4";
};
static_assert(sizeof(MXFP4) == 17);

struct IQ4_XS {
  static constexpr const char* kName = "IQ4_XS";
  using Layout = Block256<Codebook<NonLinear>, BytePerGroup<8>>;
  Half scale;
  uint8_t group_high[2], group_low[4];  // six bits for each group: its scale + 32
  uint8_t nibbles[8][16];

  void Repack(Layout& out, int row) const {
    for (int run = 0; run < 8; ++run) {
      uint8_t codes[32];
      SplitNibbles(nibbles[run], codes);
      out.codes[run].Set(row, codes);
      const int biased = BitField<4>(group_low, run) | BitField<2>(group_high, run) << 4;
      out.group_scales.Set(row, run, biased - 32);
    }
    out.scales[row] = scale;
  }
};
static_assert(sizeof(IQ4_XS) == 136);

}  // namespace moesplit::formats
