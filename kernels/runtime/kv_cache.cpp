#include "runtime/kv_cache.h"

#include <cstring>

#include "runtime/platform.h"

namespace moesplit {

KvCache::KvCache(int pages, int kv_heads, int head_dim, int rotary_dim, bool quantized)
    : pages_(pages),
      kv_heads_(kv_heads),
      head_dim_(head_dim),
      rotary_dim_(rotary_dim),
      quantized_(quantized) {
  Require(pages > 0 && kv_heads > 0 && kv_heads <= 1024 && head_dim > 0 && head_dim <= 4096 &&
              rotary_dim >= 0 && rotary_dim <= 4096,
          "a KV cache cannot have ", pages, " pages of ", kv_heads, " heads of ", head_dim);
  memory_ = Reserve(PageBytes() * kv_heads * pages);
}

void KvCache::Store(const Kernels& kernels, int page, int head, int slot, const float* key,
                    const float* rest) const {
  const int rest_dim = latent() ? rotary_dim_ : head_dim_;
  if (quantized_) {
    auto* tiles = reinterpret_cast<ByteTile*>(Page(page, head));
    kernels.store_bytes(key, head_dim_, slot, true, tiles);
    kernels.store_bytes(rest, rest_dim, slot, latent(), tiles + KeyTiles());
  } else {
    auto* keys = reinterpret_cast<Half*>(Page(page, head));
    kernels.store_key(key, head_dim_, slot, keys);
    (latent() ? kernels.store_key : kernels.store_value)(rest, rest_dim, slot,
                                                         keys + head_dim_ * kPageTokens);
  }
}

KvCache::View KvCache::Read(const Kernels& kernels, int page, int head, Half* spare) const {
  const auto* keys = reinterpret_cast<const Half*>(Page(page, head));
  if (quantized_) {
    const auto* tiles = reinterpret_cast<const ByteTile*>(keys);
    kernels.widen_bytes(tiles, head_dim_, true, spare);
    kernels.widen_bytes(tiles + KeyTiles(), latent() ? rotary_dim_ : padded_dim(), latent(),
                        spare + head_dim_ * kPageTokens);
    keys = spare;
    spare += PageHalves();
  }
  if (!latent()) return {keys, keys + head_dim_ * kPageTokens};
  kernels.keys_to_values(keys, padded_dim(), spare);
  return {keys, spare};
}

void KvCache::CopyPage(int from, int to) const {
  Require(from >= 0 && from < pages_ && to >= 0 && to < pages_, "no such page");
  std::memmove(Page(to, 0), Page(from, 0), PageBytes() * kv_heads_);
}

}  // namespace moesplit
