// The layout of the types whose weights come, four or eight at a time, from a large table.
//
// They stay as small in memory as in the file. A kernel expands a few blocks at a time into
// `Expanded` ones, in its cache, and multiplies those as it does any others.
#pragma once

#include <bit>
#include <cstdint>

#include "layouts.h"

namespace moesplit {

enum class Signs {
  kEach,       // a bit for each weight
  kEvenOctet,  // seven bits for eight weights, of which an even number are negative
  kOctet,      // a bit for each eight
  kRun,        // a bit for all 32
};

// 32 weights of one row, in plain form.
struct GridRun {
  int indices[8];
  uint32_t signs;  // the lowest bit is for the first weight, or the first eight
  int scales[2];   // a group's weights are multiplied by twice this, plus one
};

// weight = code - 64.
struct SevenBits {
  static constexpr int kOffset = 64;
  static constexpr int kMax = 127;
  Line lines[8];
};

template <int kGroups>
struct IntPerGroup {
  static constexpr int kCount = kGroups;
  int32_t values[kGroups][kPanelRows];
};

// A `Grid` gives:
//   kEntries, kWidth     the table's shape
//   kLevels[]            the values that occur in it
//   Weight(value, sign)  the integer weight for one of those and its sign bit
//   kSigns, kFactor      how signs are stored; a power of two that multiplies the block's scale
//   kScales, kScaleBits  the groups in a run, and the bits for each one's scale
template <class Grid>
struct GridBlock {
  static constexpr int kColumns = 256;
  using Expanded = Block256<SevenBits, IntPerGroup<8 * Grid::kScales>, false, float>;

  // A kernel looks up two indices at a time, in the two halves of a lane.
  static constexpr int kLookups = 16 / Grid::kWidth;
  static constexpr int kLevelBits = 16 / Grid::kWidth;
  static constexpr int kLevelCount = sizeof(Grid::kLevels);
  static constexpr int kHighBits = std::bit_width(Grid::kEntries - 1u) - 8;

  // What fits no line goes into a spare word, which holds from its lowest bit: the high bits of
  // the even indices and of the odd ones, the scales, and signs that have no line. Four of its
  // bits take the places in the sign line that kEvenOctet leaves free.
  static constexpr bool kSignLine =
      Grid::kSigns == Signs::kEach || Grid::kSigns == Signs::kEvenOctet;
  static constexpr int kScalesAt = 2 * kLookups * kHighBits;
  static constexpr int kSignsAt = kScalesAt + Grid::kScales * Grid::kScaleBits;
  static constexpr int kSpareBytes =
      (kSignsAt + 7 +
       (Grid::kSigns == Signs::kEvenOctet ? -4
        : Grid::kSigns == Signs::kOctet   ? 4
                                          : Grid::kSigns == Signs::kRun)) /
      8;

  // For each run, the low bytes of the indices and then the signs. Byte j of the sign line is for
  // weight j of each quad: the even quads in its low half, and the odd ones in its high half.
  Line lines[8][kLookups / 2 + kSignLine];
  [[no_unique_address]] FieldIf<(kSpareBytes > 0),
                                uint8_t[8][kSpareBytes ? kSpareBytes : 1][kPanelRows]> spare;
  Half scales[kPanelRows];

  // Expects zeroed memory.
  void Set(int row, int run, const GridRun& from) {
    uint32_t word = 0;
    for (int i = 0; i < 2 * kLookups; ++i) {
      const uint32_t index = from.indices[i];
      lines[run][i / 4].rows[row] |= (index & 255) << (i % 2 * 16 + i / 2 % 2 * 8);
      word |= index >> 8 << (i % 2 * kLookups + i / 2) * kHighBits;
    }
    for (int i = 0; i < Grid::kScales; ++i)
      word |= from.scales[i] << (kScalesAt + i * Grid::kScaleBits);
    if constexpr (kSignLine) {
      uint32_t signs = Grid::kSigns == Signs::kEvenOctet ? word >> 8 * kSpareBytes << 28 : 0;
      for (int quad = 0; quad < 8; ++quad) {
        const uint32_t bit_in_each_byte = (from.signs >> 4 * quad & 15) * 0x00204081 & 0x01010101;
        signs |= bit_in_each_byte << (quad / 2 + quad % 2 * 4);
      }
      lines[run][kLookups / 2].rows[row] = signs;
    } else {
      word |= from.signs << kSignsAt;
    }
    if constexpr (kSpareBytes > 0) {
      for (int i = 0; i < kSpareBytes; ++i)
        spare[run][i][row] = static_cast<uint8_t>(word >> 8 * i);
    }
  }

  // Packs a table entry's levels into 16 bits, or returns -1 if one of its values is no level.
  // Nibbles 0, 2, 1 and 3 are for weights 0 to 3, and in entries of eight also for weights 4 to 7.
  static int PackEntry(const int8_t* values) {
    int entry = 0;
    for (int i = 0; i < Grid::kWidth; ++i) {
      int level = 0;
      while (level < kLevelCount && Grid::kLevels[level] != values[i]) ++level;
      if (level == kLevelCount) return -1;
      entry |= level << (i % 2 * 8 + i / 2 % 2 * 4 + i / 4 * 2);
    }
    return entry;
  }
};

}  // namespace moesplit
