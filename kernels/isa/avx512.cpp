// Primitives for AVX-512 with VNNI. They are documented in portable.cpp.
#include "isa/x86_512.h"

namespace moesplit {
namespace {

constexpr int kTileTokens = 6, kTileVectors = 2;
constexpr bool kNarrowSums = false, kUnsignedBytes = true;

// In assembly because gcc 12 copies the accumulator around every use of the intrinsic.
template <bool kSigned>
MOESPLIT_INLINE I32 Dot4(I32 sum, U32 weights, I32 activations) {
  static_assert(!kSigned);
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(activations));
  return sum;
}

[[maybe_unused]] MOESPLIT_INLINE I32 WidenSums(I32 sums) { return sums; }

MOESPLIT_INLINE I32 Dot2(I32 sum, I32 a, I32 b) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

}  // namespace
}  // namespace moesplit

#include "simd/table.h"

namespace moesplit {
extern constinit const Kernels kAvx512Kernels = MakeKernels();
}
