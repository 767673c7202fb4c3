// Pages that hold one entry for every few tokens.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstring>
#include <memory>

#include "kernels.h"
#include "runtime/check.h"
#include "runtime/platform.h"

namespace moesplit {

// An entry is a row of f16 in the page of its group's last token. Copies share the memory.
class Entries {
 public:
  Entries(int pages, int size, int ratio) : pages_(pages), size_(size), ratio_(ratio) {
    Require(pages > 0 && size > 0 && size <= 1 << 16, "entries cannot have the size ", size);
    Require(ratio > 0 && (kPageTokens % ratio == 0 || ratio % kPageTokens == 0), "groups of ",
            ratio, " tokens do not fit pages of ", kPageTokens);
    memory_ = Reserve(pages * BlockBytes());
  }

  int pages() const { return pages_; }
  int size() const { return size_; }
  int ratio() const { return ratio_; }
  int padded_size() const { return CeilDiv(size_, kPanelRows) * kPanelRows; }
  size_t BlockBytes() const { return PerPage() * padded_size() * sizeof(Half); }
  std::byte* data() const { return memory_.get(); }

  // `pages` are the sequence's.
  Half* Row(const int32_t* pages, int index) const {
    const size_t page = pages[((index + 1) * ratio_ - 1) / kPageTokens];
    return reinterpret_cast<Half*>(data()) + (page * PerPage() + index % PerPage()) * padded_size();
  }

  void Store(const Kernels& kernels, const int32_t* pages, int index, const float* values) const {
    Half* row = Row(pages, index);
    for (int at = 0; at < size_; at += kPanelRows) {
      kernels.store_value(values + at, std::min(kPanelRows, size_ - at), 0, row + at);
    }
  }

  void Read(const int32_t* pages, int index, float* values) const {
    const Half* row = Row(pages, index);
    std::transform(row, row + size_, values, [](Half half) {  // which is finite
      const uint32_t bits = std::bit_cast<uint16_t>(half);
      return std::bit_cast<float>((bits & 0x8000) << 16 | (bits & 0x7FFF) << 13) * 0x1p112f;
    });
  }

  // To a slot of a page that is laid out as values.
  void CopyTo(const int32_t* pages, int index, int slot, Half* page) const {
    const Half* row = Row(pages, index);
    for (int at = 0; at < size_; at += kPanelRows) {
      std::memcpy(page + (at + slot) * kPanelRows, row + at, kPanelRows * sizeof(Half));
    }
  }

 private:
  int PerPage() const { return std::max(1, kPageTokens / ratio_); }

  int pages_, size_, ratio_;
  std::shared_ptr<std::byte> memory_;
};

}  // namespace moesplit
