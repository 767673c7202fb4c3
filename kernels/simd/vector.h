// Vector types and the operations that compilers get right unaided.
//
// Each file in isa/ defines MOESPLIT_LANES, includes this, adds its primitives, and then includes
// table.h. Everything in simd/ has internal linkage, and calls nothing from the standard library
// that might not be inlined: the linker must never choose an AVX-512 copy of a shared function.
#pragma once

#include <cstdint>

#include "layouts.h"

#define MOESPLIT_INLINE [[gnu::always_inline]] inline
#define MOESPLIT_UNROLL _Pragma("GCC unroll 16")

namespace moesplit {
namespace {

constexpr int kLanes = MOESPLIT_LANES;

using F32 = float __attribute__((vector_size(kLanes * 4)));
using I32 = int32_t __attribute__((vector_size(kLanes * 4)));
using Words = int16_t __attribute__((vector_size(kLanes * 2)));
using U32 = uint32_t __attribute__((vector_size(kLanes * 4)));

template <class T>
MOESPLIT_INLINE T Load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof(T));
  return value;
}

template <class T>
MOESPLIT_INLINE void Store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof(T));
}

// Subtracting zero, unlike adding it, changes no float, so this compiles to a bare broadcast.
MOESPLIT_INLINE F32 Splat(float value) { return value - F32{}; }
MOESPLIT_INLINE I32 Splat(int32_t value) { return value - I32{}; }

MOESPLIT_INLINE F32 ToFloat(I32 value) { return __builtin_convertvector(value, F32); }

// LookupWords, for instruction sets that have nothing better.
template <int kCount>
MOESPLIT_INLINE void LookupWordsOneByOne(const uint16_t* table, const U32 (&indices)[kCount],
                                         U32 (&words)[kCount]) {
  MOESPLIT_UNROLL
  for (int i = 0; i < kCount; ++i) {
    MOESPLIT_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) {
      const uint32_t pair = indices[i][lane];
      words[i][lane] = table[pair & 0xFFFF] | uint32_t{table[pair >> 16]} << 16;
    }
  }
}

template <class T>
MOESPLIT_INLINE constexpr T Min(T a, T b) {
  return a < b ? a : b;
}

template <class T>
MOESPLIT_INLINE constexpr T Max(T a, T b) {
  return a > b ? a : b;
}

}  // namespace
}  // namespace moesplit
