// GGUF's K-quants: 256 weights in groups of 16 or 32, each with an integer scale of its own.
// They spread a run of 32 consecutive codes over the same bit field of 32 bytes.
#pragma once

#include "formats/bits.h"
#include "layouts.h"

namespace moesplit::formats {

// Adds to `codes`, at bit `kShift`, the `kWidth` bits that `bytes` holds for run number `run`.
template <int kWidth, int kShift = 0>
void AddRun(const uint8_t* bytes, int run, uint8_t* codes) {
  constexpr int kRunsPerByte = 8 / kWidth;
  bytes += run / kRunsPerByte * 32;
  const int shift = run % kRunsPerByte * kWidth;
  for (int i = 0; i < 32; ++i) codes[i] |= (bytes[i] >> shift & ((1 << kWidth) - 1)) << kShift;
}

struct Q2_K {
  static constexpr const char* kName = "Q2_K";
  using Layout = Block256<Planes<2, 0>, NibblePerGroup<16>, /*kMins=*/true>;
  uint8_t groups[16];  // low half: scale; high half: min
  uint8_t low_bits[64];
  Half scale, min_scale;

  void Repack(Layout& out, int row) const {
    for (int run = 0; run < 8; ++run) {
      uint8_t codes[32] = {};
      AddRun<2>(low_bits, run, codes);
      out.codes[run].Set(row, codes);
    }
    for (int group = 0; group < 16; ++group) {
      out.group_scales.Set(row, group, groups[group] & 15);
      out.group_mins.Set(row, group, groups[group] >> 4);
    }
    out.scales[row] = scale;
    out.min_scales[row] = min_scale;
  }
};
static_assert(sizeof(Q2_K) == 84);

struct Q3_K {
  static constexpr const char* kName = "Q3_K";
  using Layout = Block256<Planes<3, 4>, BytePerGroup<16>>;
  uint8_t high_bits[32];
  uint8_t low_bits[64];
  uint8_t group_low[8], group_high[4];  // six bits for each group: its scale + 32
  Half scale;

  void Repack(Layout& out, int row) const {
    for (int run = 0; run < 8; ++run) {
      uint8_t codes[32] = {};
      AddRun<2>(low_bits, run, codes);
      AddRun<1, 2>(high_bits, run, codes);
      out.codes[run].Set(row, codes);
    }
    for (int group = 0; group < 16; ++group) {
      const int low = group_low[group % 8] >> (group / 8 * 4) & 15;
      const int high = group_high[group % 4] >> (group / 4 * 2) & 3;
      out.group_scales.Set(row, group, (low | high << 4) - 32);
    }
    out.scales[row] = scale;
  }
};
static_assert(sizeof(Q3_K) == 110);

// Six-bit scales and mins for eight groups. Groups 0-3 fill the low bits of `scales` and `mins`;
// groups 4-7 take four bits from `rest` and the two that are left at the top of those bytes.
struct ScalesAndMins {
  Half scale, min_scale;
  uint8_t scales[4], mins[4], rest[4];

  template <class Layout>
  void Repack(Layout& out, int row) const {
    for (int i = 0; i < 4; ++i) {
      out.group_scales.Set(row, i, scales[i] & 63);
      out.group_mins.Set(row, i, mins[i] & 63);
      out.group_scales.Set(row, i + 4, (rest[i] & 15) | scales[i] >> 6 << 4);
      out.group_mins.Set(row, i + 4, rest[i] >> 4 | mins[i] >> 6 << 4);
    }
    out.scales[row] = scale;
    out.min_scales[row] = min_scale;
  }
};

struct Q4_K {
  static constexpr const char* kName = "Q4_K";
  using Layout = Block256<Planes<4, 0>, BytePerGroup<8>, /*kMins=*/true>;
  ScalesAndMins groups;
  uint8_t low_bits[128];

  void Repack(Layout& out, int row) const {
    groups.Repack(out, row);
    for (int run = 0; run < 8; ++run) {
      uint8_t codes[32] = {};
      AddRun<4>(low_bits, run, codes);
      out.codes[run].Set(row, codes);
    }
  }
};
static_assert(sizeof(Q4_K) == 144);

struct Q5_K {
  static constexpr const char* kName = "Q5_K";
  using Layout = Block256<Planes<5, 0>, BytePerGroup<8>, /*kMins=*/true>;
  ScalesAndMins groups;
  uint8_t high_bits[32];
  uint8_t low_bits[128];

  void Repack(Layout& out, int row) const {
    groups.Repack(out, row);
    for (int run = 0; run < 8; ++run) {
      uint8_t codes[32] = {};
      AddRun<4>(low_bits, run, codes);
      AddRun<1, 4>(high_bits, run, codes);
      out.codes[run].Set(row, codes);
    }
  }
};
static_assert(sizeof(Q5_K) == 176);

struct Q6_K {
  static constexpr const char* kName = "Q6_K";
  using Layout = Block256<Planes<6, 32>, BytePerGroup<16>>;
  uint8_t low_bits[128];  // in each half of the block, runs come in the order 0, 2, 1, 3
  uint8_t high_bits[64];
  int8_t group_scales[16];
  Half scale;

  void Repack(Layout& out, int row) const {
    for (int run = 0; run < 8; ++run) {
      uint8_t codes[32] = {};
      AddRun<4>(low_bits, (run & 4) | (run & 1) << 1 | (run & 2) >> 1, codes);
      AddRun<2, 4>(high_bits, run, codes);
      out.codes[run].Set(row, codes);
    }
    for (int group = 0; group < 16; ++group) out.group_scales.Set(row, group, group_scales[group]);
    out.scales[row] = scale;
  }
};
static_assert(sizeof(Q6_K) == 210);

}  // namespace moesplit::formats
