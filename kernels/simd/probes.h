// Loops that do nothing but read memory, or nothing but multiply bytes.
#pragma once

#include "simd/tiles.h"

namespace moesplit {
namespace {

// `bytes` is a multiple of 1 KiB.
int32_t ProbeReads(const std::byte* from, size_t bytes) {
  Prefetcher ahead(from + 8192, 1);
  I32 seen[4] = {};
  for (size_t at = 0; at < bytes; at += 4 * 64) {
    ahead.Cover(4 * 64);
    MOESPLIT_EACH(line, 4) seen[line] |= Load<I32>(from + at + line * 64);
  }
  return (seen[0] | seen[1] | seen[2] | seen[3])[0];
}

int32_t ProbeDots(int64_t multiply_adds) {
  constexpr int kChains = 12;  // enough to hide the latency, and few enough for 16 registers
  I32 sums[kChains], total = {};
  MOESPLIT_EACH(chain, kChains) sums[chain] = Splat(chain);
  for (; multiply_adds > 0; multiply_adds -= kChains * kLanes * 4) {
    // Feeding a chain its own sum keeps the compiler from sharing or hoisting the product.
    MOESPLIT_EACH(chain, kChains)
    sums[chain] = Dot4<false>(sums[chain], U32{} + 0x01010101, sums[chain]);
  }
  MOESPLIT_EACH(chain, kChains) total ^= sums[chain];
  return total[0];
}

}  // namespace
}  // namespace moesplit
