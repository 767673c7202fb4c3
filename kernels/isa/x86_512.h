// The primitives that AVX-512 has with and without VNNI. They are documented in portable.cpp.
#pragma once

#include <immintrin.h>

#define MOESPLIT_LANES 16
#include "simd/vector.h"

namespace moesplit {
namespace {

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

MOESPLIT_INLINE Words LoadBytesAsWords(const void* from) {
  return Words(_mm256_cvtepi8_epi16(Load<__m128i>(from)));
}

MOESPLIT_INLINE U32 Lookup(const uint8_t* table, U32 codes) {
  return U32(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(Load<__m128i>(table)), __m512i(codes)));
}

// A tree of permutes, each over 64 entries, is faster than gathering. Loading the table is what
// limits it, so all the vectors go through it together.
template <int kEntries, int kCount>
MOESPLIT_INLINE void LookupWords(const uint16_t* table, const U32 (&indices)[kCount],
                                 U32 (&words)[kCount]) {
  if constexpr (kEntries == 64) {
    __m512i low = Load<__m512i>(table), high = Load<__m512i>(table + 32);
    asm("" : "+v"(low), "+v"(high));  // or each permute loads them again
    MOESPLIT_UNROLL
    for (int i = 0; i < kCount; ++i) {
      words[i] = U32(_mm512_permutex2var_epi16(low, __m512i(indices[i]), high));
    }
  } else {
    constexpr int kHalf = kEntries / 2;
    U32 upper[kCount];
    LookupWords<kHalf>(table, indices, words);
    LookupWords<kHalf>(table + kHalf, indices, upper);
    MOESPLIT_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const __mmask32 above = _mm512_test_epi16_mask(__m512i(indices[i]), _mm512_set1_epi16(kHalf));
      words[i] = U32(_mm512_mask_blend_epi16(above, __m512i(words[i]), __m512i(upper[i])));
    }
  }
}

}  // namespace
}  // namespace moesplit
