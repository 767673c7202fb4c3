#include "runtime/platform.h"

#include <sys/mman.h>

#include <cstdint>
#include <new>

#if defined(__linux__)
#include <sched.h>
#include <sys/auxv.h>
#endif
#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace moesplit {

CpuFeatures DetectCpu() {
  CpuFeatures cpu;
#if defined(__x86_64__)
  // The builtins also check that the system saves the registers. Older compilers lack some names.
  unsigned a = 0, b = 0, c = 0, d = 0;
  const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  cpu.avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  cpu.avx_vnni = cpu.avx2 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 4 & 1);
  cpu.avx512_vnni = cpu.avx2 && __builtin_cpu_supports("avx512vnni") &&
                    __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
                    __builtin_cpu_supports("avx512dq");
#elif defined(__aarch64__) && defined(__linux__)
  cpu.neon_dot = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__aarch64__) && defined(__APPLE__)
  cpu.neon_dot = true;
#endif
  return cpu;
}

void PinThread([[maybe_unused]] const std::vector<int>& cpus) {
#if defined(__linux__)
  cpu_set_t set;
  CPU_ZERO(&set);
  for (const int cpu : cpus) CPU_SET(cpu, &set);
  sched_setaffinity(0, sizeof(set), &set);  // a refusal costs only speed
#endif
}

std::shared_ptr<std::byte> Reserve(size_t bytes) {
#if defined(__SANITIZE_ADDRESS__)  // which watches the edges of heap blocks only
  constexpr std::align_val_t kLine{64};
  return {new (kLine) std::byte[bytes](),
          [=](std::byte* block) { operator delete[](block, kLine); }};
#else
  constexpr size_t kHugePage = 2 << 20;
  const size_t length = bytes + kHugePage;
  void* mapping = mmap(nullptr, length, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  auto* start =
      static_cast<std::byte*>(mapping) + -reinterpret_cast<uintptr_t>(mapping) % kHugePage;
#if defined(MADV_HUGEPAGE)
  madvise(start, bytes, MADV_HUGEPAGE);
#endif
  return {start, [=](std::byte*) { munmap(mapping, length); }};
#endif
}

}  // namespace moesplit
