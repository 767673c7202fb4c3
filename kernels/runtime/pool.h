// The persistent threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include "runtime/check.h"
#include "runtime/platform.h"

namespace moesplit {

// Each thread starts on its own stretch of a job's tasks, so that it reads memory in one stream and
// can prefetch for the task after. One that runs dry steals the back half of another's stretch.
// The caller works too, and waits only for threads that took part: one that is asleep or has no
// core delays nobody.
//
// All that is written during a job lies in the threads' own cache lines. A counter that all of them
// share would pass from core to core, at some 50 ns each, twice in every job.
class Pool {
 public:
  // `cores` is empty, or the logical CPUs for each thread. The first entry is the caller's affair.
  Pool(int threads, const std::vector<std::vector<int>>& cores);
  ~Pool();

  int threads() const { return static_cast<int>(members_.size()); }

  // Calls body(task, thread) for every task below `tasks`. One caller at a time; no exceptions.
  template <class Body>
  void Run(int tasks, const Body& body) {
    if (tasks <= 1 || threads() == 1) {
      for (int task = 0; task < tasks; ++task) body(task, 0);
      return;
    }
    Launch(tasks, &body, [](const void* erased, int task, int thread) {
      (*static_cast<const Body*>(erased))(task, thread);
    });
  }

 private:
  using Call = void (*)(const void* body, int task, int thread);

  // The caller invites a thread, and withdraws an invitation that was not taken up.
  enum State { kIdle, kInvited, kWorking };

  struct alignas(128) Member {        // two lines, since CPUs fetch them in pairs
    std::atomic<uint64_t> bounds{0};  // its stretch: first task in the low half, end in the high
    std::atomic<State> state{kIdle};
    std::atomic<bool> asleep{false};
    std::mutex mutex;
    std::condition_variable wake;
  };

  void Launch(int tasks, const void* body, Call call);
  void Work(int thread);
  bool Steal(int thread);
  void Serve(int thread);
  void AwaitInvitation(Member& self);
  void Wake(Member& member);
  void Stop();

  std::vector<Member> members_;
  std::vector<std::thread> workers_;
  std::atomic<bool> stopping_{false};
  // The job, which only threads that have been invited to it read.
  alignas(128) int crew_ = 0;  // the threads that may take part: a small job troubles few
  const void* body_ = nullptr;
  Call call_ = nullptr;
};

// Calls body(row) for every row, in tasks large enough to be worth handing out.
template <class Body>
void ForEachRow(Pool& pool, int rows, int cost_per_row, const Body& body) {
  const int task_rows = CeilDiv(8192, cost_per_row);
  pool.Run(CeilDiv(rows, task_rows), [&](int task, int) {
    const int end = std::min(rows, (task + 1) * task_rows);
    for (int row = task * task_rows; row < end; ++row) body(static_cast<size_t>(row));
  });
}

// Waits for another thread's work in progress, giving up the core if that takes long.
template <class Condition>
void SpinUntil(const Condition& done) {
  for (int spins = 0; !done(); ++spins) spins < 512 ? SpinPause() : std::this_thread::yield();
}

}  // namespace moesplit
