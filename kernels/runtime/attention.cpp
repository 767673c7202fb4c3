#include "runtime/attention.h"

#include <algorithm>
#include <cstring>
#include <limits>

namespace moesplit {

KvCache::KvCache(int pages, int kv_heads, int head_dim)
    : pages_(pages), kv_heads_(kv_heads), head_dim_(head_dim) {
  Require(pages > 0 && kv_heads > 0 && kv_heads <= 1024 && head_dim > 0 && head_dim <= 4096,
          "a KV cache cannot have ", pages, " pages of ", kv_heads, " heads of ", head_dim);
  memory_ = Reserve(PageHalves() * sizeof(Half) * kv_heads * pages);
}

// The arithmetic of one call, on one tile and KV head at a time.
class Attention::Job {
 public:
  Job(const Kernels& kernels, const Step& step, const AttentionCall& call)
      : group(call.heads / call.cache.kv_heads()),
        partial_bytes(sizeof(PartialAttention) + call.cache.padded_dim() * sizeof(float)),
        kernels_(kernels),
        step_(step),
        call_(call),
        cache_(call.cache) {}

  int FirstKey(int position) const {
    return call_.window > 0 ? std::max(0, position + 1 - call_.window) : 0;
  }

  void Store(const Tile& tile, int head) const {
    for (int token = tile.first_token; token < tile.first_token + tile.tokens; ++token) {
      const int position = step_.positions[token];
      const size_t at = (static_cast<size_t>(token) * cache_.kv_heads() + head) * cache_.head_dim();
      kernels_.store_key_value(call_.keys + at, call_.values + at, cache_.head_dim(),
                               position % kPageTokens, PageAt(tile, head, position / kPageTokens));
    }
  }

  // `partials` and `totals` hold one PartialAttention for each of the tile's tokens and heads.
  void Attend(const Tile& tile, int head, int index, std::byte* partials) const {
    Span span = {{}, cache_.head_dim(), cache_.padded_dim(), call_.scale};
    const int last_page = step_.positions[tile.first_token + tile.tokens - 1] / kPageTokens;
    for (int i = 0; i < 2 * kSpanPages; ++i) {
      span.pages[i] = PageAt(tile, head, std::min(index * kSpanPages + i, last_page));
    }
    Query queries[kMaxGroup];
    const auto within = [&](int key) {
      return std::clamp(key - index * kSpanTokens, 0, kSpanTokens);
    };
    for (int row = 0; row < Rows(tile); ++row) {
      const int position = step_.positions[tile.first_token + row / group];
      queries[row] = {call_.queries + Offset(tile, head, row), within(FirstKey(position)),
                      within(position + 1), At(partials, row)};
    }
    kernels_.attend(span, queries, Rows(tile));
  }

  void Clear(const Tile& tile, std::byte* totals) const {
    std::memset(totals, 0, Rows(tile) * partial_bytes);
    for (int row = 0; row < Rows(tile); ++row) {
      At(totals, row)->max = -std::numeric_limits<float>::infinity();
    }
  }

  void Merge(const Tile& tile, std::byte* totals, std::byte* partials) const {
    for (int row = 0; row < Rows(tile); ++row) {
      kernels_.merge(At(totals, row), At(partials, row), cache_.padded_dim());
    }
  }

  void Finish(const Tile& tile, int head, std::byte* totals) const {
    for (int row = 0; row < Rows(tile); ++row) {
      const auto* values = reinterpret_cast<const float*>(At(totals, row) + 1);
      const float inverse = 1 / At(totals, row)->sum;
      std::transform(values, values + cache_.head_dim(), call_.out + Offset(tile, head, row),
                     [=](float value) { return value * inverse; });
    }
  }

  const int group;
  const size_t partial_bytes;

 private:
  int Rows(const Tile& tile) const { return tile.tokens * group; }

  size_t Offset(const Tile& tile, int head, int row) const {
    const size_t token = tile.first_token + row / group;
    return (token * call_.heads + head * group + row % group) * cache_.head_dim();
  }

  Half* PageAt(const Tile& tile, int head, int index) const {
    return cache_.Page(step_.PagesOf(tile.sequence)[index], head);
  }

  PartialAttention* At(std::byte* partials, int row) const {
    return reinterpret_cast<PartialAttention*>(partials + row * partial_bytes);
  }

  const Kernels& kernels_;
  const Step& step_;
  const AttentionCall& call_;
  const KvCache& cache_;
};

void Attention::Run(Cpu& cpu, const Step& step, const AttentionCall& call) {
  const Job job(cpu.kernels, step, call);
  const int tile_tokens = std::max(1, 48 / job.group);
  int spans = 0, widest = 0;
  tiles_.clear();
  for (int sequence = 0; sequence < step.sequences(); ++sequence) {
    const int end = step.seq_starts[sequence + 1];
    for (int first = step.seq_starts[sequence]; first < end; first += tile_tokens) {
      const int tokens = std::min(tile_tokens, end - first), position = step.positions[first];
      const Tile& tile =
          tiles_.emplace_back(Tile{sequence, first, tokens, job.FirstKey(position) / kSpanTokens,
                                   CeilDiv(position + tokens, kSpanTokens), spans});
      spans += tile.end_span - tile.first_span;
      widest = std::max(widest, tokens);
    }
  }

  // Tasks run head by head, which keeps a thread on the same keys.
  const int heads = call.cache.kv_heads(), tiles = static_cast<int>(tiles_.size());
  const int threads = cpu.pool.threads();
  // A tile that is alone in its sequence reads nothing that another writes.
  const bool lone_tiles = tiles == step.sequences();
  // Few long sequences would leave threads idle, so their spans become tasks of their own.
  const bool split = heads * tiles < 4 * threads && spans > tiles && threads > 1;
  if (split || !lone_tiles) {
    cpu.pool.Run(heads * tiles,
                 [&](int task, int) { job.Store(tiles_[task % tiles], task / tiles); });
  }

  const size_t tile_bytes = widest * job.group * job.partial_bytes;
  std::byte* own = partials_.Fit(tile_bytes * (2 * threads + (split ? heads * spans : 0)));
  std::byte* shared = own + tile_bytes * 2 * threads;  // [head][span of a tile]
  if (split) {
    cpu.pool.Run(heads * spans, [&](int task, int) {
      const Tile& tile = *--std::ranges::upper_bound(tiles_, task % spans, {}, &Tile::first_task);
      job.Attend(tile, task / spans, tile.first_span + task % spans - tile.first_task,
                 shared + task * tile_bytes);
    });
  }
  cpu.pool.Run(heads * tiles, [&](int task, int thread) {
    const Tile& tile = tiles_[task % tiles];
    const int head = task / tiles;
    if (!split && lone_tiles) job.Store(tile, head);
    std::byte* totals = own + tile_bytes * 2 * thread;
    job.Clear(tile, totals);
    for (int span = tile.first_span; span < tile.end_span; ++span) {
      std::byte* partials = totals + tile_bytes;
      if (split) {
        partials = shared + (head * spans + tile.first_task + span - tile.first_span) * tile_bytes;
      } else {
        job.Attend(tile, head, span, partials);
      }
      job.Merge(tile, totals, partials);
    }
    job.Finish(tile, head, totals);
  });
}

}  // namespace moesplit
