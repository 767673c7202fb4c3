// Paged attention: the sharing of its work among threads.
#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <vector>

#include "kernels.h"
#include "runtime/cpu.h"
#include "runtime/entries.h"
#include "runtime/grouping.h"
#include "runtime/history.h"
#include "runtime/kv_cache.h"
#include "runtime/memory.h"
#include "runtime/step.h"

namespace moesplit {

// Keys that lie in no KV cache: a token's latest rows, and then entries for groups of earlier ones.
struct CompressedKeys {
  int RecentCount(int position) const { return std::min(position, recent.history.rows) + 1; }
  int EntryCount(int position) const { return entries ? (position + 1) / entries->ratio() : 0; }

  PastRows recent;
  std::optional<Entries> entries;
};

struct AttentionCall {
  KvCache cache;
  int heads;
  float scale;
  int window = 0;                 // how many positions a token sees, its own included; 0 for all
  std::vector<float> sinks = {};  // empty, or each head's extra logit, which has no value
  const float* queries;           // [tokens][heads][head_dim]
  const float* keys = nullptr;    // [tokens][KV heads][head_dim]
  const float* values = nullptr;  // like keys; a latent cache takes none
  // Only a latent cache takes these. They are like queries and keys, but `rotary_dim` wide.
  const float *rotary_queries = nullptr, *rotary_keys = nullptr;
  // Only a sparse cache takes these: [tokens][choosers][top_k], as Indexer writes them.
  const int32_t* chosen = nullptr;
  int top_k = 0;
  Grouping grouping = {};
  // With these, the cache only gives the shape of a page, and any choice is of entries.
  std::optional<CompressedKeys> compressed = {};
  float* out;  // like queries

  // How many keys there are for a token, the ones before its window included.
  int KeyCount(int position) const {
    if (!compressed) return chosen ? grouping.KeyCount(position, top_k) : position + 1;
    const int entries = compressed->EntryCount(position);
    return compressed->RecentCount(position) + (chosen ? std::min(entries, top_k) : entries);
  }
  // Whether a token's keys are not simply the start of its sequence's pages.
  bool Gathers(int position) const { return compressed || KeyCount(position) <= position; }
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
