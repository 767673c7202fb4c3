#include "runtime/attention.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <utility>

namespace moesplit {
namespace {

// Rows of queries in a tile. Latents take more, to share the cost of laying them out as values.
constexpr int kTileRows = 48, kLatentTileRows = Attention::kMaxGroup;
// For the partial sums of spans that wait to be merged, unless the threads need more to keep busy.
constexpr size_t kWaitingBytes = size_t{32} << 20;

int FirstKey(int position, int window) {
  return window > 0 ? std::max(0, position + 1 - window) : 0;
}

int LastKey(const Step& step, int token, int window) {
  return window > 0 ? step.horizons[token] : step.positions[token];
}

// Into how many parts to cut the heads that share keys, so that every thread has work.
int GroupParts(int group, int tasks, int threads) {
  int parts = 1;
  while (tasks * parts < 2 * threads && threads > 1 && group % (2 * parts) == 0 &&
         group / (2 * parts) >= 16) {
    parts *= 2;
  }
  return parts;
}

}  // namespace

// The arithmetic of one call, on one tile and one group at a time. A group is the query heads of a
// KV head, or one of `parts` equal parts of them.
class Attention::Job {
 public:
  Job(const Kernels& kernels, const Step& step, const AttentionCall& call, int parts, int widest)
      : groups(call.cache.kv_heads() * parts),
        group_heads(call.heads / groups),
        partial_bytes(sizeof(PartialAttention) + call.cache.padded_dim() * sizeof(float)),
        tile_bytes(widest * group_heads * partial_bytes),
        spare_halves(call.cache.SpareHalves() * kSpanPages),
        kernels_(kernels),
        step_(step),
        call_(call),
        cache_(call.cache),
        parts_(parts) {}

  void Store(const Tile& tile, int kv_head) const {
    const int dim = cache_.head_dim(), rotary_dim = cache_.rotary_dim();
    for (int token = tile.first_token; token < tile.first_token + tile.tokens; ++token) {
      const int position = step_.positions[token], slot = position % kPageTokens;
      const size_t at = static_cast<size_t>(token) * cache_.kv_heads() + kv_head;
      cache_.Store(kernels_, PageAt(tile, position / kPageTokens), kv_head, slot,
                   call_.keys + at * dim,
                   cache_.latent() ? call_.rotary_keys + at * rotary_dim : call_.values + at * dim);
    }
  }

  // `partials` and `totals` hold one PartialAttention for each of the tile's tokens and heads.
  // `spare` has room for a span of pages.
  void Attend(const Tile& tile, int group, int index, Half* spare, std::byte* partials) const {
    Span span = {{}, {}, cache_.head_dim(), cache_.rotary_dim(), cache_.padded_dim(), call_.scale};
    const int last_position = LastKey(step_, tile.first_token + tile.tokens - 1, call_.window);
    const int keys = call_.KeyCount(last_position), kv_head = group / parts_;
    const int last_page = (keys - 1) / kPageTokens;
    const bool gathers = call_.Gathers(last_position);
    for (int i = 0; i < 2 * kSpanPages; ++i) {
      const int nth = index * kSpanPages + i;
      const std::byte* page = gathers
                                  ? reinterpret_cast<std::byte*>(spare)
                                  : cache_.Page(PageAt(tile, std::min(nth, last_page)), kv_head);
      if (i < kSpanPages && nth <= last_page) {
        Half* own = spare + i * cache_.SpareHalves();
        const auto view = gathers ? Gather(tile, kv_head, nth * kPageTokens, keys, own)
                                  : cache_.Read(kernels_, page, own);
        span.keys[i] = view.keys;
        span.values[i] = view.values;
      } else {
        span.keys[i] = reinterpret_cast<const Half*>(page);
      }
    }
    Query queries[kMaxGroup];
    const auto within = [&](int key) {
      return std::clamp(key - index * kSpanTokens, 0, kSpanTokens);
    };
    for (int row = 0; row < Rows(tile); ++row) {
      const int token = tile.first_token + row / group_heads, position = step_.positions[token];
      const size_t at = QueryIndex(tile, group, row);
      queries[row] = {
          call_.queries + at * span.head_dim, call_.rotary_queries + at * span.rotary_dim,
          within(FirstKey(position, call_.window)),
          within(call_.KeyCount(LastKey(step_, token, call_.window))), At(partials, row)};
    }
    kernels_.attend(span, queries, Rows(tile));
  }

  // A sink is a key that comes before all others and whose value is zero.
  void Start(const Tile& tile, int group, std::byte* totals) const {
    std::memset(totals, 0, Rows(tile) * partial_bytes);
    for (int row = 0; row < Rows(tile); ++row) {
      *At(totals, row) = call_.sinks.empty()
                             ? PartialAttention{-std::numeric_limits<float>::infinity(), 0}
                             : PartialAttention{call_.sinks[HeadOf(group, row)], 1};
    }
  }

  void Merge(const Tile& tile, std::byte* totals, std::byte* partials) const {
    for (int row = 0; row < Rows(tile); ++row) {
      kernels_.merge(At(totals, row), At(partials, row), cache_.padded_dim());
    }
  }

  void Finish(const Tile& tile, int group, std::byte* totals) const {
    const int dim = cache_.head_dim();
    for (int row = 0; row < Rows(tile); ++row) {
      const auto* values = reinterpret_cast<const float*>(At(totals, row) + 1);
      const float inverse = 1 / At(totals, row)->sum;
      std::transform(values, values + dim, call_.out + QueryIndex(tile, group, row) * dim,
                     [=](float value) { return value * inverse; });
    }
  }

  const int groups, group_heads;
  const size_t partial_bytes, tile_bytes, spare_halves;

 private:
  int Rows(const Tile& tile) const { return tile.tokens * group_heads; }
  int HeadOf(int group, int row) const { return group * group_heads + row % group_heads; }

  size_t QueryIndex(const Tile& tile, int group, int row) const {
    const size_t token = tile.first_token + row / group_heads;
    return token * call_.heads + HeadOf(group, row);
  }

  int PageAt(const Tile& tile, int index) const {
    return step_.PagesOf(tile.sequence, call_.window > 0)[index];
  }

  // The page that a lone token's keys make, from `first` on. Beyond `end` it repeats the last.
  KvCache::View Gather(const Tile& tile, int kv_head, int first, int end, Half* spare) const {
    const int token = tile.first_token, position = step_.positions[token];
    const int choosers = call_.grouping.choosers;
    const size_t choice = static_cast<size_t>(token) * choosers + kv_head % choosers;
    const int32_t* chosen = call_.chosen ? call_.chosen + choice * call_.top_k : nullptr;
    const int32_t* pages = step_.PagesOf(tile.sequence);
    if (!call_.compressed) {
      int32_t positions[kPageTokens];
      for (int slot = 0; slot < kPageTokens; ++slot) {
        const int key = std::min(first + slot, end - 1);
        positions[slot] = call_.grouping.PositionOf(key, position, chosen, call_.top_k);
      }
      return cache_.Gather(kernels_, pages, kv_head, positions, spare);
    }
    const CompressedKeys& keys = *call_.compressed;
    const int recent = keys.RecentCount(position);
    for (int slot = 0; slot < kPageTokens; ++slot) {
      const int key = std::min(first + slot, end - 1);
      if (key < recent) {
        kernels_.store_value(keys.recent.Row(step_, token, key), cache_.head_dim(), slot, spare);
      } else {
        keys.entries->CopyTo(pages, chosen ? chosen[key - recent] : key - recent, slot, spare);
      }
    }
    return cache_.ReadGathered(kernels_, spare);
  }

  PartialAttention* At(std::byte* partials, int row) const {
    return reinterpret_cast<PartialAttention*>(partials + row * partial_bytes);
  }

  const Kernels& kernels_;
  const Step& step_;
  const AttentionCall& call_;
  const KvCache& cache_;
  const int parts_;
};

int Attention::CutTiles(const Step& step, int tile_tokens, const AttentionCall& call) {
  int spans = 0;
  tiles_.clear();
  for (int sequence = 0; sequence < step.sequences(); ++sequence) {
    const int end = step.seq_starts[sequence + 1];
    for (int first = step.seq_starts[sequence]; first < end; first += tiles_.back().tokens) {
      const int position = step.positions[first];
      int tokens = std::min(tile_tokens, end - first);
      while (tokens > 1 && call.Gathers(position + tokens - 1)) --tokens;
      const Tile& tile = tiles_.emplace_back(Tile{
          sequence, first, tokens, FirstKey(position, call.window) / kSpanTokens,
          CeilDiv(call.KeyCount(LastKey(step, first + tokens - 1, call.window)), kSpanTokens)});
      spans += tile.Spans();
    }
  }
  return spans;
}

void Attention::Run(Cpu& cpu, const Step& step, const AttentionCall& call) {
  const bool latent = call.cache.latent();
  const int kv_heads = call.cache.kv_heads(), sharing = call.heads / kv_heads;
  const int rows = latent || call.cache.sparse() ? kLatentTileRows : kTileRows;
  const int spans = CutTiles(step, std::max(1, rows / sharing), call);
  const int tiles = static_cast<int>(tiles_.size()), threads = cpu.pool.threads();
  const int parts = GroupParts(sharing, kv_heads * spans, threads);
  const Job job(cpu.kernels, step, call, parts, std::ranges::max(tiles_, {}, &Tile::tokens).tokens);

  // Few long sequences would leave threads idle, so their spans become tasks of their own.
  const bool split = job.groups * tiles < 4 * threads && spans > tiles && threads > 1;
  // A task that is alone with its keys reads nothing that another writes.
  const bool stores = !call.compressed;
  const bool stores_own = stores && !split && parts == 1 && tiles == step.sequences();
  if (stores && !stores_own) {
    cpu.pool.Run(kv_heads * tiles,
                 [&](int task, int) { job.Store(tiles_[task % tiles], task / tiles); });
  }
  if (split) return RunBySpan(cpu.pool, job);

  std::byte* own = partials_.Fit(job.tile_bytes * 2 * threads);
  Half* spares = spares_.Fit(job.spare_halves * threads);
  // Tasks run group by group, which keeps a thread on the same keys.
  cpu.pool.Run(job.groups * tiles, [&](int task, int thread) {
    const Tile& tile = tiles_[task % tiles];
    const int group = task / tiles;
    if (stores_own) job.Store(tile, group);
    std::byte *totals = own + job.tile_bytes * 2 * thread, *partials = totals + job.tile_bytes;
    job.Start(tile, group, totals);
    for (int span = tile.first_span; span < tile.end_span; ++span) {
      job.Attend(tile, group, span, spares + job.spare_halves * thread, partials);
      job.Merge(tile, totals, partials);
    }
    job.Finish(tile, group, totals);
  });
}

// In waves of a few spans of every tile, so that memory does not grow with the context.
void Attention::RunBySpan(Pool& pool, const Job& job) {
  const int tiles = static_cast<int>(tiles_.size()), sums = job.groups * tiles;
  const int longest = std::ranges::max(tiles_, {}, &Tile::Spans).Spans();
  const int fitting = static_cast<int>(kWaitingBytes / job.tile_bytes);
  const int wave = std::min(longest, CeilDiv(std::max(fitting, 8 * pool.threads()), sums));
  std::byte* totals = partials_.Fit(job.tile_bytes * sums * (1 + wave));  // [group][tile]
  std::byte* waiting = totals + job.tile_bytes * sums;                    // [group][span of a tile]
  Half* spares = spares_.Fit(job.spare_halves * pool.threads());
  for (int done = 0; done < longest; done += wave) {
    const auto share = [&](const Tile& tile) { return std::clamp(tile.Spans() - done, 0, wave); };
    int spans = 0;
    for (Tile& tile : tiles_) tile.first_task = std::exchange(spans, spans + share(tile));
    pool.Run(job.groups * spans, [&](int task, int thread) {
      const Tile& tile = *--std::ranges::upper_bound(tiles_, task % spans, {}, &Tile::first_task);
      job.Attend(tile, task / spans, tile.first_span + done + task % spans - tile.first_task,
                 spares + job.spare_halves * thread, waiting + task * job.tile_bytes);
    });
    pool.Run(sums, [&](int task, int) {
      const Tile& tile = tiles_[task % tiles];
      const int group = task / tiles, first = group * spans + tile.first_task;
      std::byte* total = totals + task * job.tile_bytes;
      if (done == 0) job.Start(tile, group, total);
      for (int span = first; span < first + share(tile); ++span) {
        job.Merge(tile, total, waiting + span * job.tile_bytes);
      }
      if (done + wave >= longest) job.Finish(tile, group, total);
    });
  }
}

}  // namespace moesplit
