// The graph's ops for attention, and for choosing its keys.
#include "runtime/check.h"
#include "runtime/graph.h"

namespace moesplit {
namespace {

// Whether it has a row of this width for each token. One that is absent counts as 0 wide.
bool Fits(const std::optional<Tensor>& x, int width) {
  return x ? x->width == width && !x->per_output : width == 0;
}

const float* DataOf(const std::optional<Tensor>& x) { return x ? x->data() : nullptr; }

}  // namespace

void Graph::RecordAttention(AttentionCall call, const std::optional<Tensor>& chosen) {
  const Grouping& grouping = call.grouping;
  if (!call.compressed) {
    Require(call.cache.pages() == step_.PageCount(call.window > 0),
            "the cache belongs to another graph");
    Require(call.cache.sparse() == chosen.has_value(),
            "a sparse cache, and no other, takes a choice of keys");
  }
  if (chosen) {
    Require(chosen->is_integer && !chosen->per_output && call.window == 0 && grouping.size > 0 &&
                (grouping.choosers == 1 || grouping.choosers == call.cache.kv_heads()) &&
                chosen->width % grouping.choosers == 0,
            "that is no choice of keys for this cache");
    call.chosen = reinterpret_cast<const int32_t*>(chosen->data());
    call.top_k = chosen->width / grouping.choosers;
  }
  Require(call.heads / call.cache.kv_heads() <= Attention::kMaxGroup, "at most ",
          Attention::kMaxGroup, " query heads can share a KV head");
  Require(call.scale > 0 && call.window >= 0, "the attention scale and window must be positive");
  Require(call.sinks.empty() || std::ssize(call.sinks) == call.heads, "each head needs one sink");
  recorded_.push_back([=, this] { attention_.Run(*cpu_, step_, call); });
}

Tensor Graph::Attend(const Tensor& queries, const Tensor& keys, const Tensor& values,
                     const KvCache& cache, float scale, int window, std::vector<float> sinks,
                     const std::optional<Tensor>& chosen, Grouping grouping) {
  const int kv_width = cache.kv_heads() * cache.head_dim();
  Require(!cache.latent() && Fits(keys, kv_width) && Fits(values, kv_width) &&
              queries.width % kv_width == 0 && !queries.per_output,
          "the queries, keys and values do not fit the cache");
  const Tensor out = Empty(queries.width, false);
  RecordAttention({.cache = cache,
                   .heads = queries.width / cache.head_dim(),
                   .scale = scale,
                   .window = window,
                   .sinks = std::move(sinks),
                   .queries = queries.data(),
                   .keys = keys.data(),
                   .values = values.data(),
                   .grouping = grouping,
                   .out = out.data()},
                  chosen);
  return out;
}

Tensor Graph::AttendLatents(const Tensor& queries, const std::optional<Tensor>& rotary_queries,
                            const Tensor& latents, const std::optional<Tensor>& rotary_keys,
                            const KvCache& cache, float scale, const std::optional<Tensor>& chosen,
                            Grouping grouping) {
  const int heads = queries.width / cache.head_dim();
  Require(cache.latent() && cache.kv_heads() == 1 && Fits(latents, cache.head_dim()) &&
              Fits(rotary_keys, cache.rotary_dim()) && Fits(queries, heads * cache.head_dim()) &&
              Fits(rotary_queries, heads * cache.rotary_dim()),
          "the queries and latents do not fit the cache");
  const Tensor out = Empty(queries.width, false);
  RecordAttention({.cache = cache,
                   .heads = heads,
                   .scale = scale,
                   .queries = queries.data(),
                   .keys = latents.data(),
                   .rotary_queries = DataOf(rotary_queries),
                   .rotary_keys = DataOf(rotary_keys),
                   .grouping = grouping,
                   .out = out.data()},
                  chosen);
  return out;
}

void Graph::StoreKeys(const Tensor& rows, const KvCache& cache) {
  const int keys = cache.kv_heads() * cache.head_dim();
  Require(Fits(rows, keys + (cache.latent() ? cache.rotary_dim() : keys)) &&
              cache.pages() == step_.page_count,
          "the keys do not fit the cache");
  RecordRows(rows, rows.width, [=, this, in = rows.data(), width = rows.width](size_t row) {
    const int position = step_.positions[row];
    const int page = step_.PagesOf(step_.sequence_of[row])[position / kPageTokens];
    for (int head = 0; head < cache.kv_heads(); ++head) {
      const float* key = in + row * width + head * cache.head_dim();
      cache.Store(cpu_->kernels, page, head, position % kPageTokens, key, key + keys);
    }
  });
}

Tensor Graph::AttendCompressed(const Tensor& queries, const Past& recent,
                               const std::optional<Entries>& entries,
                               const std::optional<Tensor>& chosen, float scale,
                               std::vector<float> sinks) {
  const int size = recent.first.width;
  Require(Fits(queries, queries.width / size * size) &&
              (entries ? entries->size() == size && entries->pages() == step_.page_count : !chosen),
          "the queries and entries do not fit the recent keys");
  const Tensor out = Empty(queries.width, false);
  RecordAttention(
      {.cache = KvCache(1, 1, size, 0, /*quantized=*/false, /*sparse=*/true, /*latent=*/true),
       .heads = queries.width / size,
       .scale = scale,
       .sinks = std::move(sinks),
       .queries = queries.data(),
       .compressed = CompressedKeys{RowsOf(recent), entries},
       .out = out.data()},
      chosen);
  return out;
}

Tensor Graph::RecordChoice(IndexCall call) {
  Require(call.cache ? call.cache->latent() && !call.cache->sparse() &&
                           call.cache->pages() == step_.page_count &&
                           call.dim == call.cache->head_dim() + call.cache->rotary_dim()
                     : call.entries->pages() == step_.page_count,
          "the indexer's keys do not fit its cache");
  Tensor chosen = Empty(call.grouping.choosers * call.top_k, false);
  chosen.is_integer = true;
  call.chosen = reinterpret_cast<int32_t*>(chosen.data());
  recorded_.push_back([=, this] { indexer_.Run(*cpu_, step_, call); });
  return chosen;
}

Tensor Graph::ChooseKeys(const Tensor& queries, const Tensor& keys, const Tensor& weights,
                         const KvCache& cache, int top_k) {
  Require(Fits(queries, weights.width * keys.width) && !keys.per_output && !weights.per_output,
          "the indexer's queries, keys and weights do not fit each other");
  return RecordChoice({.cache = cache,
                       .heads = weights.width,
                       .dim = keys.width,
                       .top_k = top_k,
                       .queries = queries.data(),
                       .keys = keys.data(),
                       .weights = weights.data(),
                       .chosen = nullptr});
}

Tensor Graph::ChooseEntries(const Tensor& queries, const std::optional<Tensor>& weights,
                            const Entries& entries, int top_k) {
  const int heads = queries.width / entries.size();
  Require(Fits(queries, heads * entries.size()) && (!weights || Fits(weights, heads)),
          "the indexer's queries and weights do not fit its entries");
  return RecordChoice({.entries = entries,
                       .grouping = {entries.ratio()},
                       .heads = heads,
                       .dim = entries.size(),
                       .top_k = top_k,
                       .queries = queries.data(),
                       .weights = DataOf(weights),
                       .chosen = nullptr});
}

Tensor Graph::ChooseBlocks(const Tensor& queries, const Tensor& keys, const KvCache& cache,
                           int top_k, int block) {
  const int heads = queries.width / keys.width;
  Require(Fits(queries, heads * keys.width) && !keys.per_output && block > 1,
          "the indexer's queries, keys and blocks do not fit each other");
  return RecordChoice({.cache = cache,
                       .grouping = {block, true, heads},
                       .heads = heads,
                       .dim = keys.width,
                       .top_k = top_k,
                       .queries = queries.data(),
                       .keys = keys.data(),
                       .chosen = nullptr});
}

}  // namespace moesplit
