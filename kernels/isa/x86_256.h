// The primitives that AVX2 and AVX-VNNI share. They are documented in portable.cpp.
#pragma once

#include <immintrin.h>

#define MOESPLIT_LANES 8
#include "simd/vector.h"

namespace moesplit {
namespace {

MOESPLIT_INLINE F32 Fma(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }

MOESPLIT_INLINE F32 LoadHalves(const Half* from) { return _mm256_cvtph_ps(Load<__m128i>(from)); }

MOESPLIT_INLINE void StoreHalves(Half* to, F32 values) {
  Store(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

MOESPLIT_INLINE U32 LoadWords(const void* from) {
  return U32(_mm256_cvtepu16_epi32(Load<__m128i>(from)));
}

MOESPLIT_INLINE I32 LoadSignedBytes(const void* from) {
  return I32(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(Load<int64_t>(from))));
}

MOESPLIT_INLINE Words LoadBytesAsWords(const void* from) {
  return Words(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(Load<int64_t>(from))));
}

MOESPLIT_INLINE U32 Lookup(const uint8_t* table, U32 codes) {
  const __m256i twice = _mm256_broadcastsi128_si256(Load<__m128i>(table));
  return U32(_mm256_shuffle_epi8(twice, __m256i(codes)));
}

// Gathering is no faster.
template <int kEntries, int kCount>
MOESPLIT_INLINE void LookupWords(const uint16_t* table, const U32 (&indices)[kCount],
                                 U32 (&words)[kCount]) {
  LookupWordsOneByOne(table, indices, words);
}

MOESPLIT_INLINE I32 Dot2(I32 sum, I32 a, I32 b) {
  return sum + I32(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}

}  // namespace
}  // namespace moesplit
