// Unquantised GGUF types.
#pragma once

#include "layouts.h"

namespace moesplit::formats {

template <class Scalar>
struct Float {
  using Layout = FloatColumn<Scalar>;
  Scalar value;

  void Repack(Layout& out, int row) const { out.rows[row] = value; }
};

struct F32 : Float<float> {
  static constexpr const char* kName = "F32";
};

struct F16 : Float<Half> {
  static constexpr const char* kName = "F16";
};

struct BF16 : Float<Bfloat> {
  static constexpr const char* kName = "BF16";
};

struct F8_E4M3 : Float<Fp8> {
  static constexpr const char* kName = "F8_E4M3";
};

}  // namespace moesplit::formats
