// Primitives for AVX-512 with VNNI. They are documented in portable.cpp.
#include <immintrin.h>

#define MOESPLIT_LANES 16
#include "simd/vector.h"

namespace moesplit {
namespace {

constexpr int kTileTokens = 6, kTileVectors = 2;
constexpr bool kNarrowSums = false, kUnsignedBytes = true;

MOESPLIT_INLINE F32 Fma(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }

MOESPLIT_INLINE F32 LoadHalves(const Half* from) { return _mm512_cvtph_ps(Load<__m256i>(from)); }

MOESPLIT_INLINE void StoreHalves(Half* to, F32 values) {
  Store(to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

MOESPLIT_INLINE U32 LoadWords(const void* from) {
  return U32(_mm512_cvtepu16_epi32(Load<__m256i>(from)));
}

MOESPLIT_INLINE I32 LoadSignedBytes(const void* from) {
  return I32(_mm512_cvtepi8_epi32(Load<__m128i>(from)));
}

MOESPLIT_INLINE U32 Lookup(const uint8_t* table, U32 codes) {
  return U32(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(Load<__m128i>(table)), __m512i(codes)));
}

// A tree of permutes, each over 64 entries, is faster than gathering.
template <int kEntries>
MOESPLIT_INLINE U32 LookupWords(const uint16_t* table, U32 indices) {
  const __m512i at = __m512i(indices);
  if constexpr (kEntries == 64) {
    return U32(_mm512_permutex2var_epi16(Load<__m512i>(table), at, Load<__m512i>(table + 32)));
  } else {
    constexpr int kHalf = kEntries / 2;
    return U32(_mm512_mask_blend_epi16(_mm512_test_epi16_mask(at, _mm512_set1_epi16(kHalf)),
                                       __m512i(LookupWords<kHalf>(table, indices)),
                                       __m512i(LookupWords<kHalf>(table + kHalf, indices))));
  }
}

// In assembly because gcc 12 copies the accumulator around every use of the intrinsic.
template <bool kSigned>
MOESPLIT_INLINE I32 Dot4(I32 sum, U32 weights, I32 activations) {
  static_assert(!kSigned);
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(activations));
  return sum;
}

[[maybe_unused]] MOESPLIT_INLINE I32 WidenSums(I32 sums) { return sums; }

MOESPLIT_INLINE I32 Dot2(I32 sum, I32 a, I32 b) {
  return I32(_mm512_dpwssd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
}

}  // namespace
}  // namespace moesplit

#include "simd/table.h"

namespace moesplit {
extern constinit const Kernels kAvx512Kernels = MakeKernels();
}
