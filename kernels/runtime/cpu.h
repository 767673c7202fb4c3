// What one service computes with: an instruction set, a pool and memory for weights.
#pragma once

#include <mutex>
#include <string>
#include <vector>

#include "kernels.h"
#include "runtime/fair_mutex.h"
#include "runtime/memory.h"
#include "runtime/pool.h"

namespace moesplit {

// The instruction sets that this build has and this CPU runs, fastest first.
std::vector<std::string> AvailableIsas();

const Kernels& FindKernels(const std::string& isa);

struct Cpu {
  Cpu(const std::string& isa, int threads, const std::vector<std::vector<int>>& cores);

  const Kernels& kernels;
  Pool pool;
  Arena weights;
  FairMutex busy;  // held by whoever uses the pool or the arena
};

}  // namespace moesplit
