// Dense matmul: several matrices applied to the same tokens, as one job.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "runtime/cpu.h"
#include "runtime/matrix.h"
#include "runtime/memory.h"

namespace moesplit {

struct Projected {
  Matrix weights;
  float* out;  // [tokens][weights.rows()]
};

// Working memory that all layers share.
class Projection {
 public:
  static constexpr int kMaxParts = 12;

  // `x` is [tokens][columns].
  void Run(Cpu& cpu, const float* x, int tokens, const std::vector<Projected>& parts);

  // `x` is [tokens][heads][columns], and `part.out` is [tokens][heads][rows].
  void RunHeads(Cpu& cpu, const float* x, int tokens, const Projected& part);

 private:
  Counting counting_;
  Scratch<std::byte> inputs_[kMaxParts];
  Scratch<float> last_panels_;
};

}  // namespace moesplit
