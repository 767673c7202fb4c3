// The list of GGUF types. A type named here gets kernels for every instruction set.
//
// A format is a struct with the bytes of one block in the file, a `kName`, a `Layout` from
// layouts.h or grid_layout.h, and a `Repack` that moves the block into one row of that layout
// without loss.
#pragma once

#include "formats/blocks32.h"
#include "formats/codebooks.h"
#include "formats/floats.h"
#include "formats/grids.h"
#include "formats/k_quants.h"
#include "formats/runs.h"

namespace moesplit::formats {

template <class... Formats>
struct List {
  static constexpr int kCount = sizeof...(Formats);
};

using All =
    List<F32, F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS,
         MXFP4, IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, Q1_0, Q2_0, NVFP4, F8_E4M3>;

}  // namespace moesplit::formats
