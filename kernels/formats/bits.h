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

}  // namespace moesplit
