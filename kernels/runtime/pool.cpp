#include "runtime/pool.h"

#include <algorithm>
#include <chrono>

namespace moesplit {
namespace {

// An idle worker spins briefly, since the next job of a layer follows within microseconds. It then
// yields in a loop: the other service's pool may need this core, and waking a sleeping core costs
// 100 µs. Only when the service is idle does it sleep.
constexpr int kSpins = 64;
constexpr auto kYieldFor = std::chrono::milliseconds(20);

constexpr uint64_t Bounds(uint64_t first, uint64_t end) { return first | end << 32; }
constexpr int First(uint64_t bounds) { return static_cast<int>(bounds & 0xFFFFFFFF); }
constexpr int End(uint64_t bounds) { return static_cast<int>(bounds >> 32); }

}  // namespace

Pool::Pool(int threads, const std::vector<std::vector<int>>& cores) : stretches_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back(
          [this, thread, cpus = cores.empty() ? std::vector<int>() : cores[thread]] {
            if (!cpus.empty()) PinThread(cpus);
            Serve(thread);
          });
    }
  } catch (...) {
    Stop();
    throw;
  }
}

Pool::~Pool() { Stop(); }

void Pool::Stop() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void Pool::Launch(int tasks, const void* body, Call call) {
  body_ = body;
  call_ = call;
  const int crew = std::min(tasks, threads());
  crew_ = crew;
  const auto edge = [&](int thread) { return (int64_t{tasks} * thread + crew - 1) / crew; };
  for (int thread = 0; thread < crew; ++thread) {
    stretches_[thread].bounds.store(Bounds(edge(thread), edge(thread + 1)),
                                    std::memory_order_relaxed);
  }
  ++epoch_;
  if (sleeping_ > 0) {
    std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  Work(0);
  // Every task is now done or in the hands of a thread that is counted as working.
  ++epoch_;
  SpinUntil([&] { return working_ == 0; });
}

void Pool::Work(int thread) {
  std::atomic<uint64_t>& own = stretches_[thread].bounds;
  do {
    for (uint64_t bounds = own; First(bounds) < End(bounds);) {
      if (!own.compare_exchange_weak(bounds, bounds + 1)) continue;
      call_(body_, First(bounds), thread);
      bounds = own;
    }
  } while (Steal(thread));
}

bool Pool::Steal(int thread) {
  for (int step = 1, crew = crew_; step < crew; ++step) {
    std::atomic<uint64_t>& other = stretches_[(thread + step) % crew].bounds;
    for (uint64_t bounds = other; First(bounds) < End(bounds);) {
      const int middle = First(bounds) + (End(bounds) - First(bounds)) / 2;
      if (other.compare_exchange_weak(bounds, Bounds(First(bounds), middle))) {
        stretches_[thread].bounds = Bounds(middle, End(bounds));
        return true;
      }
    }
  }
  return false;
}

void Pool::Serve(int thread) {
  for (uint64_t seen = 0; !stopping_; AwaitChange(seen)) {
    seen = epoch_;
    if (seen % 2 == 0 || thread >= crew_) continue;
    ++working_;
    if (epoch_ == seen) Work(thread);  // else the caller may already be preparing another job
    --working_;
  }
}

void Pool::AwaitChange(uint64_t epoch) {
  const auto changed = [&] { return epoch_ != epoch || stopping_; };
  for (int spins = 0; spins < kSpins; ++spins) {
    if (changed()) return;
    SpinPause();
  }
  const auto bedtime = std::chrono::steady_clock::now() + kYieldFor;
  while (std::chrono::steady_clock::now() < bedtime) {
    if (changed()) return;
    std::this_thread::yield();
  }
  std::unique_lock lock(mutex_);
  ++sleeping_;
  wake_.wait(lock, changed);
  --sleeping_;
}

}  // namespace moesplit
