#include "runtime/shared_region.h"

#include <unistd.h>

#include "runtime/check.h"
#include "runtime/platform.h"

namespace moesplit {
namespace {

constexpr size_t kDirectoryBytes = kHugePageBytes;
// A layer's slices have so many sizes at most, and one of each makes no more than a whole expert.
constexpr size_t kMaxShelves = 3;

size_t RoundUp(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

}  // namespace

size_t SharedRegion::Bytes(int experts, size_t expert_bytes) {
  const size_t padded = expert_bytes + kMaxShelves * Stride(1);
  return kDirectoryBytes + RoundUp(experts * padded, kHugePageBytes) + kMaxShelves * kHugePageBytes;
}

size_t SharedRegion::Stride(size_t slice_bytes) {
  return RoundUp(slice_bytes, sysconf(_SC_PAGESIZE));
}

SharedRegion::SharedRegion(int file, int64_t offset, size_t bytes)
    : memory_(MapShared(file, offset, bytes)), bytes_(bytes), taken_(kDirectoryBytes) {}

std::shared_ptr<std::byte> SharedRegion::Take(size_t bytes) {
  Require(bytes <= bytes_ - taken_, "a shelf does not fit its shared region");
  const std::shared_ptr<std::byte> shelf(memory_, memory_.get() + taken_);
  taken_ += RoundUp(bytes, kHugePageBytes);
  return shelf;
}

void SharedRegion::Clear() {
  for (int expert = 0; expert < kMaxExperts; ++expert) Withdraw(expert);
  FreeShared(memory_.get() + kDirectoryBytes, bytes_ - kDirectoryBytes);
  taken_ = kDirectoryBytes;
}

void SharedRegion::Publish(int expert, const std::byte* slice, int first, int width) {
  Withdraw(expert);
  Entry& entry = EntryOf(expert);
  entry.offset = slice - memory_.get();
  entry.first = first;
  entry.width = width;
  ++entry.generation;
}

void SharedRegion::Withdraw(int expert) {
  Entry& entry = EntryOf(expert);
  if (entry.generation % 2 == 1) ++entry.generation;
  std::atomic_thread_fence(std::memory_order_seq_cst);  // before any of its bytes change
}

}  // namespace moesplit
