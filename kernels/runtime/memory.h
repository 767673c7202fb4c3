// Owners of large buffers.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "runtime/platform.h"

namespace moesplit {

// Packs long-lived blocks side by side, so that small matrices get huge pages too.
class Arena {
 public:
  std::shared_ptr<std::byte> Allocate(size_t bytes) {
    bytes = (bytes + 63) / 64 * 64;
    if (bytes > left_) {
      left_ = std::max(bytes, kChunkBytes);
      next_ = Reserve(left_);
    }
    const auto block = next_;
    next_ = {block, block.get() + bytes};
    left_ -= bytes;
    return block;
  }

 private:
#if defined(__SANITIZE_ADDRESS__)
  static constexpr size_t kChunkBytes = 0;  // so that every block has edges to watch
#else
  static constexpr size_t kChunkBytes = size_t{1} << 30;
#endif
  std::shared_ptr<std::byte> next_;
  size_t left_ = 0;
};

// Working memory that grows to the largest size asked of it. Growing loses the contents.
template <class T>
class Scratch {
 public:
  T* Fit(size_t count) {
    if (count > capacity_) {
      memory_ = Reserve(count * sizeof(T));
      capacity_ = count;
    }
    return data();
  }

  T* data() const { return reinterpret_cast<T*>(memory_.get()); }

 private:
  std::shared_ptr<std::byte> memory_;
  size_t capacity_ = 0;
};

// The numbers 0, 1, 2 and so on, for a matmul whose inputs lie in order.
class Counting {
 public:
  void Fit(size_t count) {
    while (numbers_.size() < count) numbers_.push_back(static_cast<int32_t>(numbers_.size()));
  }

  std::span<const int32_t> From(size_t first, size_t count) const {
    return std::span(numbers_).subspan(first, count);
  }

 private:
  std::vector<int32_t> numbers_;
};

}  // namespace moesplit
