// GGUF types of 1 to 3 bits, whose indices pick weights from a table. The tables come from the
// `gguf` package when a matrix is built.
#pragma once

#include "formats/bits.h"
#include "grid_layout.h"

namespace moesplit::formats {

struct SignedGrid {
  static constexpr int kScaleBits = 4;
  static constexpr int Weight(int value, bool sign) { return sign ? -value : value; }
};

// value = scale * (group scale + 1/2) / 4 * entry * sign.
template <int kSize, Signs kHow, int kGroups>
struct TwoBitGrid : SignedGrid {
  static constexpr int kEntries = kSize, kWidth = 8, kScales = kGroups;
  static constexpr int8_t kLevels[] = {8, 25, 43};
  static constexpr Signs kSigns = kHow;
  static constexpr float kFactor = 0.125f;
};

// value = scale * (2 * group scale + 1) * (entry ± 1/8), the minus for a set sign bit.
template <Signs kHow, int kGroups>
struct OneBitGrid {
  static constexpr int kEntries = 2048, kWidth = 8, kScales = kGroups, kScaleBits = 3;
  static constexpr int8_t kLevels[] = {-1, 0, 1};
  static constexpr Signs kSigns = kHow;
  static constexpr float kFactor = 0.125f;
  static constexpr int Weight(int value, bool sign) { return 8 * value + (sign ? -1 : 1); }
};

// Four fields of seven signs, and the group's scale in the top four bits.
struct SignsAndScale {
  uint8_t bytes[4];

  void Read(GridRun& run) const {
    const uint32_t word = Word(bytes);
    for (int octet = 0; octet < 4; ++octet) run.signs |= (word >> 7 * octet & 127) << 8 * octet;
    run.scales[0] = static_cast<int>(word >> 28);
  }
};

// Calls read(run, plain) for each of a block's runs.
template <class Layout, class Read>
void RepackRuns(Layout& out, int row, Half scale, const Read& read) {
  for (int run = 0; run < 8; ++run) {
    GridRun plain = {};
    read(run, plain);
    out.Set(row, run, plain);
  }
  out.scales[row] = scale;
}

struct IQ1_S {
  static constexpr const char* kName = "IQ1_S";
  using Layout = GridBlock<OneBitGrid<Signs::kRun, 1>>;
  Half scale;
  uint8_t low_bytes[8][4];
  uint16_t rest[8];  // three more bits of each index, three of the scale, and the sign

  void Repack(Layout& out, int row) const {
    RepackRuns(out, row, scale, [&](int run, GridRun& plain) {
      for (int i = 0; i < 4; ++i)
        plain.indices[i] = low_bytes[run][i] | (rest[run] >> 3 * i & 7) << 8;
      plain.scales[0] = rest[run] >> 12 & 7;
      plain.signs = rest[run] >> 15;
    });
  }
};
static_assert(sizeof(IQ1_S) == 50);

struct IQ1_M {
  static constexpr const char* kName = "IQ1_M";
  using Layout = GridBlock<OneBitGrid<Signs::kOctet, 2>>;
  uint8_t low_bytes[8][4];
  uint8_t nibbles[8][2];  // for each index, three more bits and its sign
  uint16_t scales[4];     // four group scales of three bits, and a quarter of the block's scale

  void Repack(Layout& out, int row) const {
    int bits = 0;
    for (int i = 0; i < 4; ++i) bits |= scales[i] >> 12 << 4 * i;
    RepackRuns(out, row, static_cast<Half>(bits), [&](int run, GridRun& plain) {
      for (int i = 0; i < 4; ++i) {
        const int nibble = BitField<4>(nibbles[run], i);
        plain.indices[i] = low_bytes[run][i] | (nibble & 7) << 8;
        plain.signs |= nibble >> 3 << i;
      }
      for (int i = 0; i < 2; ++i) plain.scales[i] = scales[run / 2] >> (run % 2 * 6 + i * 3) & 7;
    });
  }
};
static_assert(sizeof(IQ1_M) == 56);

struct IQ2_XXS {
  static constexpr const char* kName = "IQ2_XXS";
  using Layout = GridBlock<TwoBitGrid<256, Signs::kEvenOctet, 1>>;
  Half scale;
  struct {
    uint8_t indices[4];
    SignsAndScale rest;
  } runs[8];

  void Repack(Layout& out, int row) const {
    RepackRuns(out, row, scale, [&](int run, GridRun& plain) {
      for (int i = 0; i < 4; ++i) plain.indices[i] = runs[run].indices[i];
      runs[run].rest.Read(plain);
    });
  }
};
static_assert(sizeof(IQ2_XXS) == 66);

struct IQ2_XS {
  static constexpr const char* kName = "IQ2_XS";
  using Layout = GridBlock<TwoBitGrid<512, Signs::kEvenOctet, 2>>;
  Half scale;
  uint16_t octets[8][4];  // nine bits of index, and seven signs
  uint8_t group_scales[8];

  void Repack(Layout& out, int row) const {
    RepackRuns(out, row, scale, [&](int run, GridRun& plain) {
      for (int i = 0; i < 4; ++i) {
        plain.indices[i] = octets[run][i] & 511;
        plain.signs |= octets[run][i] >> 9 << 8 * i;
      }
      for (int i = 0; i < 2; ++i) plain.scales[i] = BitField<4>(group_scales, 2 * run + i);
    });
  }
};
static_assert(sizeof(IQ2_XS) == 74);

struct IQ2_S {
  static constexpr const char* kName = "IQ2_S";
  using Layout = GridBlock<TwoBitGrid<1024, Signs::kEach, 2>>;
  Half scale;
  uint8_t low_bytes[8][4];
  uint8_t signs[8][4];
  uint8_t high_bits[8];
  uint8_t group_scales[8];

  void Repack(Layout& out, int row) const {
    RepackRuns(out, row, scale, [&](int run, GridRun& plain) {
      for (int i = 0; i < 4; ++i) {
        plain.indices[i] = low_bytes[run][i] | BitField<2>(high_bits + run, i) << 8;
      }
      plain.signs = Word(signs[run]);
      for (int i = 0; i < 2; ++i) plain.scales[i] = BitField<4>(group_scales, 2 * run + i);
    });
  }
};
static_assert(sizeof(IQ2_S) == 82);

// value = scale * (group scale + 1/2) / 2 * entry * sign.
struct IQ3_XXS {
  static constexpr const char* kName = "IQ3_XXS";
  struct Grid : SignedGrid {
    static constexpr int kEntries = 256, kWidth = 4, kScales = 1;
    static constexpr int8_t kLevels[] = {4, 12, 20, 28, 36, 44, 52, 62};
    static constexpr Signs kSigns = Signs::kEvenOctet;
    static constexpr float kFactor = 0.25f;
  };
  using Layout = GridBlock<Grid>;
  Half scale;
  uint8_t indices[8][8];
  SignsAndScale rest[8];

  void Repack(Layout& out, int row) const {
    RepackRuns(out, row, scale, [&](int run, GridRun& plain) {
      for (int i = 0; i < 8; ++i) plain.indices[i] = indices[run][i];
      rest[run].Read(plain);
    });
  }
};
static_assert(sizeof(IQ3_XXS) == 98);

// value = scale * (2 * group scale + 1) * entry * sign.
struct IQ3_S {
  static constexpr const char* kName = "IQ3_S";
  struct Grid : SignedGrid {
    static constexpr int kEntries = 512, kWidth = 4, kScales = 1;
    static constexpr int8_t kLevels[] = {1, 3, 5, 7, 9, 11, 13, 15};
    static constexpr Signs kSigns = Signs::kEach;
    static constexpr float kFactor = 1;
  };
  using Layout = GridBlock<Grid>;
  Half scale;
  uint8_t low_bytes[8][8];
  uint8_t high_bits[8];
  uint8_t signs[8][4];
  uint8_t group_scales[4];

  void Repack(Layout& out, int row) const {
    RepackRuns(out, row, scale, [&](int run, GridRun& plain) {
      for (int i = 0; i < 8; ++i) {
        plain.indices[i] = low_bytes[run][i] | BitField<1>(high_bits + run, i) << 8;
      }
      plain.signs = Word(signs[run]);
      plain.scales[0] = BitField<4>(group_scales, run);
    });
  }
};
static_assert(sizeof(IQ3_S) == 110);

}  // namespace moesplit::formats
