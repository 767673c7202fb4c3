// Collects the kernels of the instruction set being compiled.
#pragma once

#include "kernels.h"
#include "simd/attention.h"
#include "simd/decode.h"
#include "simd/delta.h"
#include "simd/grids.h"
#include "simd/indexer.h"
#include "simd/logits.h"
#include "simd/matmul.h"
#include "simd/pages.h"
#include "simd/probes.h"
#include "simd/quantize.h"
#include "simd/rows.h"

namespace moesplit {
namespace {

template <class Layout>
constexpr FormatKernels KernelsFor(const Layout* layout) {
  return {FormFor(layout), Multiply<Layout>, Decode<Layout>};
}

template <class Grid>
constexpr FormatKernels KernelsFor(const GridBlock<Grid>*) {
  const typename GridBlock<Grid>::Expanded* expanded = nullptr;
  return {FormFor(expanded), MultiplyGrid<Grid>, Decode<GridBlock<Grid>>};
}

template <class... Formats>
constexpr Kernels MakeKernels(formats::List<Formats...>) {
  return {
      .formats = {KernelsFor(static_cast<const typename Formats::Layout*>(nullptr))...},
      .quantize = Quantize,
      .store_key = StoreKey,
      .store_value = StoreValue,
      .store_bytes = StoreBytes,
      .widen_bytes = WidenBytes,
      .transpose_page = TransposePage,
      .attend = Attend,
      .merge = Merge,
      .score_keys = ScoreKeys,
      .convolve = Convolve,
      .decays = Decays,
      .recur = Recur,
      .rms_norm = RmsNorm,
      .rotate = Rotate,
      .add_scaled = AddScaled,
      .soft_cap = SoftCap,
      .activate = Activate,
      .add_bias = AddBias,
      .scale = Scale,
      .sigmoid = Sigmoids,
      .dot = Dot,
      .pool = PoolRows,
      .add_weighted = AddWeighted,
      .largest = Largest,
      .weigh = Weigh,
      .tally = TallyFrom<1>,
      .tally_three = TallyFrom<3>,
      .find_between = FindBetween,
      .forbid = Forbid,
      .probe_reads = ProbeReads,
      .probe_dots = ProbeDots,
  };
}

constexpr Kernels MakeKernels() { return MakeKernels(formats::All{}); }

}  // namespace
}  // namespace moesplit
