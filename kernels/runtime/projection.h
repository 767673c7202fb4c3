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
  static constexpr int kMaxParts = 6;

  // `x` is [tokens][columns].
  void Run(Cpu& cpu, const float* x, int tokens, const std::vector<Projected>& parts);

  // `x` is [tokens][heads][columns], and `part.out` is [tokens][heads][rows].
  void RunHeads(Cpu& cpu, const float* x, int tokens, const Projected& part);

 private:
  Counting counting_;
  Scratch<std::byte> inputs_[kMaxParts];
  Scratch<float> last_panels_;
};

// Calls body(row) for every row, in tasks large enough to be worth handing out.
template <class Body>
void ForEachRow(Pool& pool, int rows, int cost_per_row, const Body& body) {
  const int task_rows = CeilDiv(8192, cost_per_row);
  pool.Run(CeilDiv(rows, task_rows), [&](int task, int) {
    const int end = std::min(rows, (task + 1) * task_rows);
    for (int row = task * task_rows; row < end; ++row) body(static_cast<size_t>(row));
  });
}

}  // namespace moesplit
