// The matmul for a GridBlock: expands a few blocks, and multiplies them by all of the tokens.
#pragma once

#include "grid_layout.h"
#include "simd/matmul.h"

namespace moesplit {
namespace {

// The code for a level in the low three bits and a sign in the fourth.
template <class Grid>
struct LevelTable {
  uint8_t codes[16] = {};
  constexpr LevelTable() {
    for (int i = 0; i < 16; ++i) {
      if (i % 8 >= GridBlock<Grid>::kLevelCount) continue;
      codes[i] = Grid::Weight(Grid::kLevels[i % 8], i >= 8) + SevenBits::kOffset;
    }
  }
};

MOESPLIT_INLINE U32 MoveBits(U32 bits, int from, int to) {
  return from >= to ? bits >> (from - to) : bits << (to - from);
}

template <class Grid>
MOESPLIT_INLINE void ExpandRun(const GridBlock<Grid>& block, const uint16_t* table, int run,
                               int row, typename GridBlock<Grid>::Expanded& out) {
  using Block = GridBlock<Grid>;
  static constexpr LevelTable<Grid> kLevels;
  U32 spare = {}, signs;
  if constexpr (Block::kSpareBytes > 0) {
    MOESPLIT_EACH(i, Block::kSpareBytes) {
      spare |= (U32(LoadSignedBytes(block.spare[run][i] + row)) & 255) << 8 * i;
    }
  }
  if constexpr (Grid::kSigns == Signs::kRun) {
    signs = -(spare >> Block::kSignsAt & 1);
  } else if constexpr (Grid::kSigns == Signs::kOctet) {
    signs = (spare >> Block::kSignsAt & 15) * 0x11111111;
  } else {
    signs = Load<U32>(block.lines[run][Block::kLookups / 2].rows + row);
  }
  if constexpr (Grid::kSigns == Signs::kEvenOctet) {
    spare |= signs >> 28 << 8 * Block::kSpareBytes;
    signs &= 0x0FFFFFFF;
    U32 parity = signs ^ signs << 16;
    parity ^= parity << 8;
    signs |= (parity ^ parity << 4) & 0xF0000000;
  }

  MOESPLIT_EACH(i, Grid::kScales) {
    const U32 scale =
        spare >> (Block::kScalesAt + i * Grid::kScaleBits) & ((1 << Grid::kScaleBits) - 1);
    Store(out.group_scales.values[run * Grid::kScales + i] + row, 2 * scale + 1);
  }

  constexpr int kHalfBits = Block::kScalesAt / 2, kQuads = 8 / Block::kLookups;
  const U32 high_bits = (spare & 0xFFFF) | spare >> kHalfBits << 16;
  U32 indices[Block::kLookups], entries[Block::kLookups];
  MOESPLIT_EACH(lookup, Block::kLookups) {
    const U32 low = Load<U32>(block.lines[run][lookup / 2].rows + row) >> lookup % 2 * 8;
    const U32 high = MoveBits(high_bits, lookup * Block::kHighBits, 8);
    indices[lookup] = (low & 0x00FF00FF) | (high & 0x01000100u * ((1 << Block::kHighBits) - 1));
  }
  LookupWords<Grid::kEntries>(table, indices, entries);
  MOESPLIT_EACH(lookup, Block::kLookups) {
    U32 levels = entries[lookup];
    // Trades nibbles, so that each byte has one from the first entry below one from the second.
    const U32 traded = (levels ^ levels >> 12) & 0xF0F0;
    levels ^= traded ^ traded << 12;
    MOESPLIT_EACH(i, kQuads) {
      const int quad = lookup * kQuads + i;
      const U32 level = levels >> i * Block::kLevelBits & (kQuads == 4 ? 0x03030303 : 0x07070707);
      const U32 sign = MoveBits(signs, quad / 2 + quad % 2 * 4, 3) & 0x08080808;
      Store(out.codes[run].lines[quad].rows + row, Lookup(kLevels.codes, level | sign));
    }
  }
}

template <class Grid>
void MultiplyGrid(const PanelProduct& job) {
  using Expanded = typename GridBlock<Grid>::Expanded;
  constexpr int kAtOnce = 2;  // small enough for L1, beside the activations
  alignas(64) Expanded expanded[kAtOnce];
  const auto* blocks = reinterpret_cast<const GridBlock<Grid>*>(job.panel);
  const uint16_t* const table = job.grid;
  Prefetcher ahead(job.next_panel, 1);
  PanelProduct part = job;
  part.panel = reinterpret_cast<const std::byte*>(expanded);
  for (int first = 0; first < job.columns / 256; first += kAtOnce) {
    part.columns = Min(kAtOnce * 256, job.columns - first * 256);
    part.inputs = job.inputs + first * sizeof(Quantized256);
    for (int b = 0; b < part.columns / 256; ++b) {
      const GridBlock<Grid>& block = blocks[first + b];
      constexpr int kRunBytes = sizeof(block) / 8 / 64 * 64;
#pragma GCC unroll 1
      for (int at = 0; at < 8 * kPanelRows; at += kLanes) {
        if (at % kPanelRows == 0) ahead.Cover(kRunBytes);
        ExpandRun(block, table, at / kPanelRows, at % kPanelRows, expanded[b]);
      }
      ahead.Cover(sizeof(block) - 8 * kRunBytes);
      for (int row = 0; row < kPanelRows; row += kLanes) {
        Store(expanded[b].scales + row, Widen(block.scales + row) * Grid::kFactor);
      }
    }
    MultiplyTiles<Expanded>(part, first > 0, Prefetcher(expanded, 64));
  }
}

}  // namespace
}  // namespace moesplit
