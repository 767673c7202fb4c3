// Primitives for NEON with the dot-product extension. They are documented in portable.cpp.
#include <arm_neon.h>

#define MOESPLIT_LANES 4
#include "simd/vector.h"

namespace moesplit {
namespace {

constexpr int kTileTokens = 4, kTileVectors = 4;
constexpr bool kNarrowSums = false, kUnsignedBytes = false;

MOESPLIT_INLINE F32 Fma(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }

MOESPLIT_INLINE F32 LoadHalves(const Half* from) { return vcvt_f32_f16(Load<float16x4_t>(from)); }

MOESPLIT_INLINE void StoreHalves(Half* to, F32 values) { Store(to, vcvt_f16_f32(values)); }

MOESPLIT_INLINE U32 LoadWords(const void* from) { return vmovl_u16(Load<uint16x4_t>(from)); }

MOESPLIT_INLINE I32 LoadSignedBytes(const void* from) {
  const int8x8_t bytes = vreinterpret_s8_s32(vdup_n_s32(Load<int32_t>(from)));
  return vmovl_s16(vget_low_s16(vmovl_s8(bytes)));
}

MOESPLIT_INLINE Words LoadBytesAsWords(const void* from) {
  return vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(Load<int32_t>(from)))));
}

MOESPLIT_INLINE U32 Lookup(const uint8_t* table, U32 codes) {
  return U32(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(codes)));
}

template <int kEntries, int kCount>
MOESPLIT_INLINE void LookupWords(const uint16_t* table, const U32 (&indices)[kCount],
                                 U32 (&words)[kCount]) {
  LookupWordsOneByOne(table, indices, words);
}

// Unsigned weights are below 128 here, so the signed instruction serves for both.
template <bool kSigned>
MOESPLIT_INLINE I32 Dot4(I32 sum, U32 weights, I32 activations) {
  return vdotq_s32(sum, int8x16_t(weights), int8x16_t(activations));
}

[[maybe_unused]] MOESPLIT_INLINE I32 WidenSums(I32 sums) { return sums; }

MOESPLIT_INLINE I32 Dot2(I32 sum, I32 a, I32 b) {
  const int16x8_t x = int16x8_t(a), y = int16x8_t(b);
  return sum + vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}

}  // namespace
}  // namespace moesplit

#include "simd/table.h"

namespace moesplit {
extern constinit const Kernels kNeonKernels = MakeKernels();
}
