// One layer's KV pages.
#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>

#include "kernels.h"
#include "runtime/check.h"

namespace moesplit {

// [page][KV head] pages, laid out as kernels.h says. Copies share the memory.
class KvCache {
 public:
  // With a `rotary_dim` it holds latents: `head_dim` values that are both key and value, and
  // `rotary_dim` more that only the key has. A quantised cache holds ByteTiles instead of f16.
  KvCache(int pages, int kv_heads, int head_dim, int rotary_dim, bool quantized);

  int pages() const { return pages_; }
  int kv_heads() const { return kv_heads_; }
  int head_dim() const { return head_dim_; }
  int rotary_dim() const { return rotary_dim_; }
  int padded_dim() const { return CeilDiv(head_dim_, kPanelRows) * kPanelRows; }
  bool latent() const { return rotary_dim_ > 0; }

  // `rest` is the token's value, or its rotary key in a cache of latents.
  void Store(const Kernels& kernels, int page, int head, int slot, const float* key,
             const float* rest) const;

  struct View {
    const Half *keys, *values;
  };
  // A page as attention reads it. What is not stored in that form is written to `spare`.
  View Read(const Kernels& kernels, int page, int head, Half* spare) const;
  size_t SpareHalves() const {
    return (quantized_ ? PageHalves() : 0) + (latent() ? ValueHalves() : 0);
  }

  std::byte* Page(size_t page, int head) const {
    return memory_.get() + (page * kv_heads_ + head) * PageBytes();
  }

  void CopyPage(int from, int to) const;

 private:
  int KeyTiles() const { return CeilDiv(head_dim_, kPanelRows); }
  size_t ValueHalves() const { return static_cast<size_t>(padded_dim()) * kPageTokens; }
  size_t PageHalves() const {
    const int columns =
        latent() ? std::max(head_dim_ + rotary_dim_, padded_dim()) : head_dim_ + padded_dim();
    return static_cast<size_t>(columns) * kPageTokens;
  }
  size_t PageBytes() const {
    const int tiles = KeyTiles() + CeilDiv(latent() ? rotary_dim_ : head_dim_, kPanelRows);
    return quantized_ ? tiles * sizeof(ByteTile) : PageHalves() * sizeof(Half);
  }

  int pages_, kv_heads_, head_dim_, rotary_dim_;
  bool quantized_;
  std::shared_ptr<std::byte> memory_;
};

}  // namespace moesplit
