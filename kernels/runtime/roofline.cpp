#include "runtime/roofline.h"

#include <algorithm>
#include <chrono>
#include <cstring>

#include "runtime/platform.h"

namespace moesplit {
namespace {

template <class Body>
double BestTasksPerSecond(Pool& pool, int tasks, const Body& body) {
  double best = 0;
  for (int run = 0; run < 5; ++run) {
    const auto start = std::chrono::steady_clock::now();
    pool.Run(tasks, body);
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    best = std::max(best, tasks / taken.count());
  }
  return best;
}

}  // namespace

double MeasureReads(Cpu& cpu, size_t bytes) {
  constexpr size_t kTaskBytes = 2 << 20;
  const int tasks = static_cast<int>(bytes / kTaskBytes) + 1;
  const auto memory = Reserve(tasks * kTaskBytes);
  const auto part = [&](int task) { return memory.get() + task * kTaskBytes; };
  std::lock_guard lock(cpu.busy);
  cpu.pool.Run(tasks, [&](int task, int) { std::memset(part(task), 1 + task % 255, kTaskBytes); });
  return kTaskBytes * BestTasksPerSecond(cpu.pool, tasks, [&](int task, int) {
           cpu.kernels.probe_reads(part(task), kTaskBytes);
         });
}

double MeasureDots(Cpu& cpu) {
  constexpr int64_t kTaskMultiplyAdds = 3 << 26;
  std::lock_guard lock(cpu.busy);
  return 2 * kTaskMultiplyAdds *
         BestTasksPerSecond(cpu.pool, 32 * cpu.pool.threads(),
                            [&](int, int) { cpu.kernels.probe_dots(kTaskMultiplyAdds); });
}

}  // namespace moesplit
