// A mutex that serves in order of arrival, so that one busy client cannot starve another.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>

namespace moesplit {

class FairMutex {
 public:
  void lock() {
    std::unique_lock lock(mutex_);
    const uint64_t ticket = issued_++;
    changed_.wait(lock, [&] { return serving_ == ticket; });
  }

  void unlock() {
    std::lock_guard lock(mutex_);
    if (++serving_ != issued_) changed_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  uint64_t issued_ = 0, serving_ = 0;
};

}  // namespace moesplit
