// Primitives for any CPU, and the description of what every instruction set must provide.
#define MOESPLIT_LANES 4
#include "simd/vector.h"

namespace moesplit {
namespace {

using I16 = int16_t __attribute__((vector_size(kLanes * 4)));
using U16 = uint16_t __attribute__((vector_size(kLanes * 4)));

// The accumulators that fit in registers: this many tokens by this many vectors of rows.
constexpr int kTileTokens = 2, kTileVectors = 2;
// Whether Dot4 adds into two int16 halves of each lane, which WidenSums must join in time.
constexpr bool kNarrowSums = true;
// Whether Dot4 takes unsigned weights up to 255. If not, such weights come signed, without offset.
constexpr bool kUnsignedBytes = false;

// a * b + c, fused or not, but always the same way.
MOESPLIT_INLINE F32 Fma(F32 a, F32 b, F32 c) { return a * b + c; }

// One uint16 for each lane.
MOESPLIT_INLINE U32 LoadWords(const void* from) {
  using Words = uint16_t __attribute__((vector_size(kLanes * 2)));
  return __builtin_convertvector(Load<Words>(from), U32);
}

// One int8 for each lane.
MOESPLIT_INLINE I32 LoadSignedBytes(const void* from) {
  const auto* bytes = static_cast<const int8_t*>(from);
  return I32{bytes[0], bytes[1], bytes[2], bytes[3]};
}

MOESPLIT_INLINE F32 LoadHalves(const Half* from) {
  const U32 bits = LoadWords(from), magnitude = bits & 0x7FFF;
  const U32 normal = (magnitude << 13) + ((127 - 15) << 23);
  const U32 subnormal = U32(ToFloat(I32(magnitude)) * 0x1p-24f);
  const U32 finite = I32(magnitude) < 0x400 ? subnormal : normal;
  return F32((I32(magnitude) >= 0x7C00 ? normal | 0x7F800000 : finite) | (bits ^ magnitude) << 16);
}

// Rounds to the nearest, ties to even. The values are within the range of f16.
MOESPLIT_INLINE void StoreHalves(Half* to, F32 values) {
  const U32 magnitude = U32(values) & 0x7FFFFFFF;
  const U32 normal = (magnitude - ((127 - 15) << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  // The last bit of a float near 0.5 is worth 2^-24, like that of a subnormal f16.
  const U32 subnormal = U32(F32(magnitude) + 0.5f) - U32(Splat(0.5f));
  const U32 bits = (F32(magnitude) < 0x1p-14f ? subnormal : normal) | (U32(values) >> 16 & 0x8000);
  for (int lane = 0; lane < kLanes; ++lane) to[lane] = static_cast<Half>(bits[lane]);
}

// Replaces each byte, which is below 16, by that entry of the table.
MOESPLIT_INLINE U32 Lookup(const uint8_t* table, U32 codes) {
  uint8_t bytes[sizeof(codes)];
  Store(bytes, codes);
  for (uint8_t& byte : bytes) byte = table[byte];
  return Load<U32>(bytes);
}

// For each uint16 of the indices, that entry of the table.
template <int kEntries, int kCount>
MOESPLIT_INLINE void LookupWords(const uint16_t* table, const U32 (&indices)[kCount],
                                 U32 (&words)[kCount]) {
  LookupWordsOneByOne(table, indices, words);
}

// Each lane gains the dot product of its four weights with its four signed activations.
template <bool kSigned>
MOESPLIT_INLINE I32 Dot4(I32 sums, U32 weights, I32 activations) {
  const I16 even = kSigned ? I16(U16(weights) << 8) >> 8 : I16(U16(weights) & 0xFF);
  const I16 odd = kSigned ? I16(weights) >> 8 : I16(U16(weights) >> 8);
  const I16 products = even * (I16(U16(activations) << 8) >> 8) + odd * (I16(activations) >> 8);
  return I32(I16(sums) + products);
}

MOESPLIT_INLINE I32 WidenSums(I32 sums) { return (I32(U32(sums) << 16) >> 16) + (sums >> 16); }

// Each lane gains the dot product of its two pairs of int16.
MOESPLIT_INLINE I32 Dot2(I32 sum, I32 a, I32 b) {
  return sum + (I32(U32(a) << 16) >> 16) * (I32(U32(b) << 16) >> 16) + (a >> 16) * (b >> 16);
}

// A signed byte for each lane.
MOESPLIT_INLINE Words LoadBytesAsWords(const void* from) {
  return __builtin_convertvector(LoadSignedBytes(from), Words);
}

}  // namespace
}  // namespace moesplit

#include "simd/table.h"

namespace moesplit {
extern constinit const Kernels kPortableKernels = MakeKernels();
}
