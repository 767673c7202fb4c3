// The sparse indexer: chooses the keys that each token attends to.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "runtime/cpu.h"
#include "runtime/entries.h"
#include "runtime/grouping.h"
#include "runtime/kv_cache.h"
#include "runtime/memory.h"
#include "runtime/step.h"

namespace moesplit {

struct IndexCall {
  // One of these two. The cache is of latents, whose two parts are the two parts of a key. If its
  // keys are grouped, each head chooses for itself, by the largest of its products with a group.
  std::optional<KvCache> cache = {};
  std::optional<Entries> entries = {};
  Grouping grouping = {};
  int heads, dim, top_k;
  const float* queries;            // [tokens][heads][dim]
  const float* keys = nullptr;     // [tokens][dim], for the cache
  const float* weights = nullptr;  // [tokens][heads], or null for ones
  // [tokens][choosers][top_k], rising. A token with fewer to choose from leaves the rest alone.
  int32_t* chosen;
};

// Working memory that all layers share.
class Indexer {
 public:
  // Writes the step's keys into their pages, then chooses. Ties go to the earlier position.
  void Run(Cpu& cpu, const Step& step, const IndexCall& call);

 private:
  struct Chooser {
    IndexQuery query;
    int candidates, keys;
    const int32_t* pages;
    int32_t* chosen;
  };

  void Choose(Cpu& cpu, const IndexCall& call, std::span<const Chooser> choosers);

  std::vector<Chooser> choosers_;
  std::vector<int> band_starts_;
  std::vector<float> ones_;
  Scratch<float> scores_;
  Scratch<Half> spares_;
};

}  // namespace moesplit
