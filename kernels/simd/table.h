// Collects the kernels of the instruction set being compiled.
#pragma once

#include "kernels.h"
#include "simd/attention.h"
#include "simd/grids.h"
#include "simd/matmul.h"
#include "simd/probes.h"
#include "simd/quantize.h"
#include "simd/rows.h"

namespace moesplit {
namespace {

template <class... Formats>
constexpr Kernels MakeKernels(formats::List<Formats...>) {
  return {
      .matmul = {KernelFor(static_cast<const typename Formats::Layout*>(nullptr))...},
      .quantize = Quantize,
      .store_key_value = StoreKeyValue,
      .attend = Attend,
      .merge = Merge,
      .rms_norm = RmsNorm,
      .rotate = Rotate,
      .add_scaled = AddScaled,
      .swiglu = SwiGlu,
      .add_weighted = AddWeighted,
      .probe_reads = ProbeReads,
      .probe_dots = ProbeDots,
  };
}

constexpr Kernels MakeKernels() { return MakeKernels(formats::All{}); }

}  // namespace
}  // namespace moesplit
