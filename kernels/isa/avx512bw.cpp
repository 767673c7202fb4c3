// Primitives for AVX-512 without VNNI, as on Skylake Xeons. They are documented in portable.cpp.
#include "isa/x86_512.h"

namespace moesplit {
namespace {

constexpr int kTileTokens = 6, kTileVectors = 2;
constexpr bool kNarrowSums = true, kUnsignedBytes = false;

template <bool kSigned>
MOESPLIT_INLINE I32 Dot4(I32 sums, U32 weights, I32 activations) {
  __m512i w = __m512i(weights), a = __m512i(activations);
  if constexpr (kSigned) {  // there is no vpsignb of this width
    a = _mm512_mask_sub_epi8(a, _mm512_movepi8_mask(w), _mm512_setzero_si512(), a);
    w = _mm512_abs_epi8(w);
  }
  __m512i total = _mm512_add_epi16(__m512i(sums), _mm512_maddubs_epi16(w, a));
  asm("" : "+v"(total));  // or the compiler reorders the additions into a tree, and spills
  return I32(total);
}

MOESPLIT_INLINE I32 WidenSums(I32 sums) {
  return I32(_mm512_madd_epi16(__m512i(sums), _mm512_set1_epi16(1)));
}

MOESPLIT_INLINE I32 Dot2(I32 sum, I32 a, I32 b) {
  return sum + I32(_mm512_madd_epi16(__m512i(a), __m512i(b)));
}

}  // namespace
}  // namespace moesplit

#include "simd/table.h"

namespace moesplit {
extern constinit const Kernels kAvx512BwKernels = MakeKernels();
}
