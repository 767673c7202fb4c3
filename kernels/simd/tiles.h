// Cuts "some tokens by 32 rows" into tiles whose accumulators fit in registers.
//
// A lane's arithmetic is the same in a tile of any shape. That is what makes a token's result
// independent of the batch around it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "layouts.h"

#define MOESPLIT_EACH(index, count) \
  MOESPLIT_UNROLL                   \
  for (int index = 0; index < (count); ++index)

namespace moesplit {
namespace {

// Vectors of rows in a tile of T tokens. A lone token needs more to hide its latencies.
template <int T>
constexpr int kVectors = Min(kPanelRows / kLanes, T == 1 ? 4 : kTileVectors);

// Walks through memory that will be needed soon, a cache line for every `passes` calls.
class Prefetcher {
 public:
  MOESPLIT_INLINE Prefetcher(const void* start, int passes)
      : position_(reinterpret_cast<uintptr_t>(start)), step_((64 + passes - 1) / passes) {}

  // To be called for each stretch of `bytes` that a pass reads.
  MOESPLIT_INLINE void Cover(int bytes) {
    if (bytes > 128 && bytes <= 512 && step_ <= 8) {  // it moves on by one line at most
      __builtin_prefetch(reinterpret_cast<const void*>(position_));
      position_ += step_ * ((bytes + 63) / 64);
      return;
    }
    MOESPLIT_EACH(line, (bytes + 63) / 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(position_));
      position_ += step_;
      asm("" : "+r"(position_));  // or the compiler keeps a pointer for each line, and spills
    }
  }

 private:
  uintptr_t position_;
  size_t step_;
};

// Calls `tile.operator()<T>(first)` for runs of tokens that are as even as can be.
template <int T = kTileTokens, class Tile>
MOESPLIT_INLINE void ForEachTile(int first, int end, int tiles, const Tile& tile) {
  for (; end - first > (T - 1) * tiles; first += T, --tiles) tile.template operator()<T>(first);
  if constexpr (T > 1) ForEachTile<T - 1>(first, end, tiles, tile);
}

MOESPLIT_INLINE int TileCount(int tokens) { return (tokens + kTileTokens - 1) / kTileTokens; }

}  // namespace
}  // namespace moesplit
