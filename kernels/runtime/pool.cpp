#include "runtime/pool.h"

#include <algorithm>
#include <chrono>
#include <span>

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

Pool::Pool(int threads, const std::vector<std::vector<int>>& cores) : members_(threads) {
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
  stopping_ = true;
  for (Member& member : members_) Wake(member);
  for (std::thread& worker : workers_) worker.join();
}

void Pool::Launch(int tasks, const void* body, Call call) {
  body_ = body;
  call_ = call;
  crew_ = std::min(tasks, threads());
  const auto edge = [&](int thread) { return (int64_t{tasks} * thread + crew_ - 1) / crew_; };
  // Plain stores, so that the lines of all the members travel at once.
  for (int thread = 0; thread < crew_; ++thread) {
    Member& member = members_[thread];
    member.bounds.store(Bounds(edge(thread), edge(thread + 1)), std::memory_order_relaxed);
    if (thread > 0) member.state.store(kInvited, std::memory_order_release);
  }
  // One that falls asleep just now is missed. The others do its share, and the next job wakes it.
  const std::span<Member> invited(members_.data() + 1, crew_ - 1);
  for (Member& member : invited) {
    if (member.asleep.load(std::memory_order_relaxed)) Wake(member);
  }

  Work(0);

  // Every task is now done, or in the hands of a thread that is working.
  for (Member& member : invited) {
    State state = member.state;
    if (state == kInvited) member.state.compare_exchange_strong(state, kIdle);
    SpinUntil([&] { return member.state == kIdle; });
  }
}

void Pool::Work(int thread) {
  std::atomic<uint64_t>& own = members_[thread].bounds;
  do {
    for (uint64_t bounds = own; First(bounds) < End(bounds);) {
      if (!own.compare_exchange_weak(bounds, bounds + 1)) continue;
      call_(body_, First(bounds), thread);
      bounds = own;
    }
  } while (Steal(thread));
}

// The caller looks at every stretch, so that none is left over. Each of the others looks only 1, 2,
// 4 and so on places ahead, or the last stretch with work would have all the threads on its line.
bool Pool::Steal(int thread) {
  for (int step = 1; step < crew_; step += thread == 0 ? 1 : step) {
    std::atomic<uint64_t>& other = members_[(thread + step) % crew_].bounds;
    for (uint64_t bounds = other; First(bounds) < End(bounds);) {
      const int middle = First(bounds) + (End(bounds) - First(bounds)) / 2;
      if (other.compare_exchange_weak(bounds, Bounds(First(bounds), middle))) {
        members_[thread].bounds = Bounds(middle, End(bounds));
        return true;
      }
    }
  }
  return false;
}

void Pool::Serve(int thread) {
  Member& self = members_[thread];
  while (!stopping_) {
    AwaitInvitation(self);
    State invited = kInvited;
    if (!self.state.compare_exchange_strong(invited, kWorking)) continue;
    Work(thread);
    self.state.store(kIdle, std::memory_order_release);
  }
}

// It may also return without one.
void Pool::AwaitInvitation(Member& self) {
  const auto is_wanted = [&] { return self.state == kInvited || stopping_; };
  for (int spins = 0; spins < kSpins; ++spins) {
    if (is_wanted()) return;
    SpinPause();
  }
  const auto bedtime = std::chrono::steady_clock::now() + kYieldFor;
  while (std::chrono::steady_clock::now() < bedtime) {
    if (is_wanted()) return;
    std::this_thread::yield();
  }
  std::unique_lock lock(self.mutex);
  self.asleep = !is_wanted();
  self.wake.wait(lock, [&] { return !self.asleep; });
}

void Pool::Wake(Member& member) {
  std::lock_guard lock(member.mutex);
  member.asleep = false;
  member.wake.notify_one();
}

}  // namespace moesplit
