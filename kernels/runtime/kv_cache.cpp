#include "runtime/kv_cache.h"

#include <cstring>

#include "runtime/platform.h"

namespace moesplit {

KvCache::KvCache(int pages, int kv_heads, int head_dim, int rotary_dim, bool quantized, bool sparse,
                 bool latent)
    : pages_(pages),
      kv_heads_(kv_heads),
      head_dim_(head_dim),
      rotary_dim_(rotary_dim),
      quantized_(quantized),
      sparse_(sparse),
      latent_(latent || rotary_dim > 0) {
  Require(pages > 0 && kv_heads > 0 && kv_heads <= 1024 && head_dim > 0 && head_dim <= 4096 &&
              rotary_dim >= 0 && rotary_dim <= 4096,
          "a KV cache cannot have ", pages, " pages of ", kv_heads, " heads of ", head_dim);
  memory_ = Reserve(PageBytes() * kv_heads * pages);
}

void KvCache::Store(const Kernels& kernels, int page, int head, int slot, const float* key,
                    const float* rest) const {
  if (quantized_) {
    auto* tiles = reinterpret_cast<ByteTile*>(Page(page, head));
    kernels.store_bytes(key, head_dim_, slot, !sparse_, tiles);
    kernels.store_bytes(rest, RestDim(), slot, RestIsKey(), tiles + KeyTiles());
  } else {
    auto* halves = reinterpret_cast<Half*>(Page(page, head));
    (sparse_ ? kernels.store_value : kernels.store_key)(key, head_dim_, slot, halves);
    (RestIsKey() ? kernels.store_key : kernels.store_value)(rest, RestDim(), slot,
                                                            halves + RestOffset());
  }
}

const Half* KvCache::Widen(const Kernels& kernels, const std::byte* page, Half* spare) const {
  if (!quantized_) return reinterpret_cast<const Half*>(page);
  const auto* tiles = reinterpret_cast<const ByteTile*>(page);
  kernels.widen_bytes(tiles, sparse_ ? padded_dim() : head_dim_, !sparse_, spare);
  kernels.widen_bytes(tiles + KeyTiles(), RestIsKey() ? rotary_dim_ : PaddedRestDim(), RestIsKey(),
                      spare + RestOffset());
  return spare;
}

KvCache::View KvCache::Read(const Kernels& kernels, const std::byte* page, Half* spare) const {
  const Half* stored = Widen(kernels, page, spare);
  if (!latent_ && !sparse_) return {stored, stored + RestOffset()};
  spare += quantized_ * PageHalves();
  kernels.transpose_page(stored, padded_dim(), spare);
  if (!sparse_) return {stored, spare};
  if (!latent_) return {spare, stored + RestOffset()};
  kernels.transpose_page(stored + RestOffset(), PaddedRestDim(), spare + head_dim_ * kPageTokens);
  return {spare, stored};
}

KvCache::View KvCache::Gather(const Kernels& kernels, const int32_t* pages, int head,
                              std::span<const int32_t, kPageTokens> positions, Half* spare) const {
  struct HalfTile {
    Half values[kPageTokens][kPanelRows];
  };
  auto* page = reinterpret_cast<std::byte*>(spare);
  for (size_t slot = 0; slot < kPageTokens; ++slot) {
    const int position = positions[slot];
    const int at = position % kPageTokens;
    const std::byte* source = Page(pages[position / kPageTokens], head);
    for (int tile = 0; tile < Tiles(); ++tile) {
      if (quantized_) {
        const ByteTile& from = reinterpret_cast<const ByteTile*>(source)[tile];
        ByteTile& to = reinterpret_cast<ByteTile*>(page)[tile];
        std::memcpy(to.codes[slot], from.codes[at], sizeof(to.codes[0]));
        to.scales[slot] = from.scales[at];
      } else {
        std::memcpy(reinterpret_cast<HalfTile*>(page)[tile].values[slot],
                    reinterpret_cast<const HalfTile*>(source)[tile].values[at],
                    kPanelRows * sizeof(Half));
      }
    }
  }
  return ReadGathered(kernels, spare);
}

}  // namespace moesplit
