// Primitives for AVX2 with FMA and F16C. They are documented in portable.cpp.
#include "isa/x86_256.h"

namespace moesplit {
namespace {

constexpr int kTileTokens = 4, kTileVectors = 2;
constexpr bool kNarrowSums = true, kUnsignedBytes = false;

template <bool kSigned>
MOESPLIT_INLINE I32 Dot4(I32 sums, U32 weights, I32 activations) {
  __m256i w = __m256i(weights), a = __m256i(activations);
  if constexpr (kSigned) {
    a = _mm256_sign_epi8(a, w);
    w = _mm256_abs_epi8(w);
  }
  __m256i total = _mm256_add_epi16(__m256i(sums), _mm256_maddubs_epi16(w, a));
  asm("" : "+x"(total));  // or the compiler reorders the additions into a tree, and spills
  return I32(total);
}

MOESPLIT_INLINE I32 WidenSums(I32 sums) {
  return I32(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1)));
}

}  // namespace
}  // namespace moesplit

#include "simd/table.h"

namespace moesplit {
extern constinit const Kernels kAvx2Kernels = MakeKernels();
}
