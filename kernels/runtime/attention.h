// Paged attention: the sharing of its work among threads.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "kernels.h"
#include "runtime/cpu.h"
#include "runtime/kv_cache.h"
#include "runtime/memory.h"
#include "runtime/step.h"

namespace moesplit {

struct AttentionCall {
  KvCache cache;
  int heads;
  float scale;
  int window = 0;                 // how many positions a token sees, its own included; 0 for all
  std::vector<float> sinks = {};  // empty, or each head's extra logit, which has no value
  const float* queries;           // [tokens][heads][head_dim]
  const float* keys;              // [tokens][KV heads][head_dim]
  const float* values = nullptr;  // like keys; a latent cache takes none
  // Only a latent cache takes these. They are like queries and keys, but `rotary_dim` wide.
  const float *rotary_queries = nullptr, *rotary_keys = nullptr;
  // Only a sparse cache takes these: [tokens][top_k] positions, as Indexer writes them.
  const int32_t* chosen = nullptr;
  int top_k = 0;
  float* out;  // like queries

  // How many keys there are for a token, the ones before its window included.
  int KeyCount(int position) const { return chosen ? std::min(position + 1, top_k) : position + 1; }
};

// Working memory that all layers share.
class Attention {
 public:
  static constexpr int kMaxGroup = 128;  // query heads for each KV head

  // Writes the step's keys and values into their pages, then attends.
  void Run(Cpu& cpu, const Step& step, const AttentionCall& call);

 private:
  // Neighbouring tokens of one sequence. With their heads they make one matrix of queries, so the
  // keys and values are read once for all of them.
  struct Tile {
    int sequence, first_token, tokens;
    int first_span, end_span;
    int first_task = 0;  // when each of its spans is a task

    int Spans() const { return end_span - first_span; }
  };

  class Job;

  // Returns how many spans they have together.
  int CutTiles(const Step& step, int tile_tokens, const AttentionCall& call);
  void RunBySpan(Pool& pool, const Job& job);

  std::vector<Tile> tiles_;
  Scratch<std::byte> partials_;
  Scratch<Half> spares_;  // a span of pages for each thread
};

}  // namespace moesplit
