// One layer's KV pages.
#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <span>

#include "kernels.h"
#include "runtime/check.h"

namespace moesplit {

// [page][KV head] pages, laid out as kernels.h says. Copies share the memory.
class KvCache {
 public:
  // With a `rotary_dim`, or with `latent`, it holds latents: `head_dim` values that are both key
  // and value, and `rotary_dim` more that only the key has. A quantised cache holds ByteTiles
  // instead of f16. `sparse` lays keys out so that a lone token is whole cache lines, for `Gather`.
  KvCache(int pages, int kv_heads, int head_dim, int rotary_dim, bool quantized,
          bool sparse = false, bool latent = false);

  int pages() const { return pages_; }
  int kv_heads() const { return kv_heads_; }
  int head_dim() const { return head_dim_; }
  int rotary_dim() const { return rotary_dim_; }
  int padded_dim() const { return KeyTiles() * kPanelRows; }
  bool sparse() const { return sparse_; }
  bool latent() const { return latent_; }

  // `rest` is the token's value, or its rotary key in a cache of latents.
  void Store(const Kernels& kernels, int page, int head, int slot, const float* key,
             const float* rest) const;

  struct View {
    const Half *keys, *values;
  };
  // A page as attention reads it. What is not stored in that form is written to `spare`.
  View Read(const Kernels& kernels, const std::byte* page, Half* spare) const;
  // The page in f16, in the order in which it is stored.
  const Half* Widen(const Kernels& kernels, const std::byte* page, Half* spare) const;
  // The same as Read, for the page that 32 of a sequence's positions would make.
  View Gather(const Kernels& kernels, const int32_t* pages, int head,
              std::span<const int32_t, kPageTokens> positions, Half* spare) const;
  // The same, for a page that has been put together at the start of `spare`.
  View ReadGathered(const Kernels& kernels, Half* spare) const {
    return Read(kernels, reinterpret_cast<std::byte*>(spare), spare + PageHalves());
  }
  size_t SpareHalves() const {
    return PageHalves() * (quantized_ + (latent_ || sparse_) + sparse_);
  }

  std::byte* Page(size_t page, int head) const {
    return memory_.get() + (page * kv_heads_ + head) * PageBytes();
  }

  // Of one page, with all its heads.
  size_t BlockBytes() const { return PageBytes() * kv_heads_; }

 private:
  int KeyTiles() const { return CeilDiv(head_dim_, kPanelRows); }
  int RestDim() const { return latent() ? rotary_dim_ : head_dim_; }
  int Tiles() const { return KeyTiles() + CeilDiv(RestDim(), kPanelRows); }
  int PaddedRestDim() const { return (Tiles() - KeyTiles()) * kPanelRows; }
  // Where the second part starts in f16, and whether that is laid out as keys.
  size_t RestOffset() const { return (sparse_ ? padded_dim() : head_dim_) * kPageTokens; }
  bool RestIsKey() const { return latent() && !sparse_; }
  size_t PageHalves() const {
    const int rest = RestIsKey() ? rotary_dim_ : PaddedRestDim();
    return std::max<size_t>(RestOffset() + rest * kPageTokens, padded_dim() * kPageTokens);
  }
  size_t PageBytes() const {
    return quantized_ ? Tiles() * sizeof(ByteTile) : PageHalves() * sizeof(Half);
  }

  int pages_, kv_heads_, head_dim_, rotary_dim_;
  bool quantized_, sparse_, latent_;
  std::shared_ptr<std::byte> memory_;
};

}  // namespace moesplit
