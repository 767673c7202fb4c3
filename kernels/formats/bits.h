// Bit fields that several GGUF types share.
#pragma once

#include <cstdint>

namespace moesplit {

// Sixteen bytes whose low halves are codes 0-15 and whose high halves are codes 16-31.
inline void SplitNibbles(const uint8_t* nibbles, uint8_t* codes) {
  for (int i = 0; i < 16; ++i) {
    codes[i] = nibbles[i] & 15;
    codes[i + 16] = nibbles[i] >> 4;
  }
}

// Field `index` of a little-endian array of `kWidth`-bit fields.
template <int kWidth>
int BitField(const uint8_t* bytes, int index) {
  return bytes[index * kWidth / 8] >> (index * kWidth % 8) & ((1 << kWidth) - 1);
}

inline uint32_t Word(const uint8_t* bytes) {
  return bytes[0] | bytes[1] << 8 | bytes[2] << 16 | uint32_t{bytes[3]} << 24;
}

}  // namespace moesplit
