// Paged attention: one layer's cache, and the sharing of its work among threads.
#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <vector>

#include "kernels.h"
#include "runtime/check.h"
#include "runtime/cpu.h"
#include "runtime/memory.h"
#include "runtime/step.h"

namespace moesplit {

// [page][KV head] pages of f16, laid out as kernels.h says. Copies share the memory.
class KvCache {
 public:
  // With a `rotary_dim` it holds latents: `head_dim` values that are both key and value, and
  // `rotary_dim` more that only the key has.
  KvCache(int pages, int kv_heads, int head_dim, int rotary_dim);

  int pages() const { return pages_; }
  int kv_heads() const { return kv_heads_; }
  int head_dim() const { return head_dim_; }
  int rotary_dim() const { return rotary_dim_; }
  int padded_dim() const { return CeilDiv(head_dim_, kPanelRows) * kPanelRows; }
  bool latent() const { return rotary_dim_ > 0; }

  Half* Page(size_t page, int head) const {
    return reinterpret_cast<Half*>(memory_.get()) + (page * kv_heads_ + head) * PageHalves();
  }

 private:
  size_t PageHalves() const {
    const int columns =
        latent() ? std::max(head_dim_ + rotary_dim_, padded_dim()) : head_dim_ + padded_dim();
    return static_cast<size_t>(columns) * kPageTokens;
  }

  int pages_, kv_heads_, head_dim_, rotary_dim_;
  std::shared_ptr<std::byte> memory_;
};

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
  float* out;  // like queries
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
    int first_task;  // when each of its spans is a task
  };

  class Job;

  // Returns how many spans they have together.
  int CutTiles(const Step& step, int tile_tokens, int window);

  std::vector<Tile> tiles_;
  Scratch<std::byte> partials_;
  Scratch<Half> latent_values_;  // a span for each thread
};

}  // namespace moesplit
