// The sparse indexer: chooses the keys that each token attends to.
#pragma once

#include <cstdint>
#include <vector>

#include "runtime/cpu.h"
#include "runtime/kv_cache.h"
#include "runtime/memory.h"
#include "runtime/step.h"

namespace moesplit {

struct IndexCall {
  KvCache cache;  // of latents, whose two parts are the two parts of a key
  int heads, top_k;
  const float* queries;  // [tokens][heads][dim]
  const float* keys;     // [tokens][dim]
  const float* weights;  // [tokens][heads]
  // [tokens][top_k] positions, rising. A token with fewer to choose from leaves the rest alone.
  int32_t* chosen;
};

// Working memory that all layers share.
class Indexer {
 public:
  // Writes the step's keys into their pages, then chooses. Ties go to the earlier position.
  void Run(Cpu& cpu, const Step& step, const IndexCall& call);

 private:
  struct Token {
    int row, length;
    const int32_t* pages;
  };

  void Choose(Cpu& cpu, const IndexCall& call, std::span<const Token> tokens);

  std::vector<Token> tokens_;
  Scratch<float> scores_;
  Scratch<Half> spares_;
};

}  // namespace moesplit
