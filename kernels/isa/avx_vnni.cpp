// Primitives for AVX-VNNI. They are documented in portable.cpp.
#include "isa/x86_256.h"

namespace moesplit {
namespace {

constexpr int kTileTokens = 5, kTileVectors = 2;
constexpr bool kNarrowSums = false, kUnsignedBytes = true;

// In assembly because gcc 12 copies the accumulator around every use of the intrinsic.
template <bool kSigned>
MOESPLIT_INLINE I32 Dot4(I32 sum, U32 weights, I32 activations) {
  static_assert(!kSigned);
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(activations));
  return sum;
}

[[maybe_unused]] MOESPLIT_INLINE I32 WidenSums(I32 sums) { return sums; }

}  // namespace
}  // namespace moesplit

#include "simd/table.h"

namespace moesplit {
extern constinit const Kernels kAvxVnniKernels = MakeKernels();
}
