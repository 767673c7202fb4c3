#include "runtime/platform.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <new>

#if defined(__linux__)
#include <sched.h>
#include <sys/auxv.h>
#include <sys/syscall.h>
#endif
#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace moesplit {
namespace {

// Private memory that starts on a huge page.
std::shared_ptr<std::byte> MapAligned(size_t bytes, int protection) {
  const size_t length = bytes + kHugePageBytes;
  void* mapping =
      mmap(nullptr, length, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  auto* start =
      static_cast<std::byte*>(mapping) + -reinterpret_cast<uintptr_t>(mapping) % kHugePageBytes;
  return {start, [=](std::byte*) { munmap(mapping, length); }};
}

}  // namespace

CpuFeatures DetectCpu() {
  CpuFeatures cpu;
#if defined(__x86_64__)
  // The builtins also check that the system saves the registers. Older compilers lack some names.
  unsigned a = 0, b = 0, c = 0, d = 0;
  const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  cpu.avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  cpu.avx_vnni = cpu.avx2 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 4 & 1);
  cpu.avx512 = cpu.avx2 && __builtin_cpu_supports("avx512bw") &&
               __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
  cpu.avx512_vnni = cpu.avx512 && __builtin_cpu_supports("avx512vnni");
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
  const std::shared_ptr<std::byte> memory = MapAligned(bytes, PROT_READ | PROT_WRITE);
#if defined(MADV_HUGEPAGE)
  madvise(memory.get(), bytes, MADV_HUGEPAGE);
#endif
  return memory;
#endif
}

void Trim([[maybe_unused]] std::byte* start, [[maybe_unused]] size_t used,
          [[maybe_unused]] size_t bytes) {
#if !defined(__SANITIZE_ADDRESS__)
  const size_t page = sysconf(_SC_PAGESIZE), kept = (used + page - 1) / page * page;
  const size_t rest = bytes > kept ? bytes - kept : 0;
#if defined(MADV_HUGEPAGE)
  madvise(start, kept, MADV_HUGEPAGE);
  madvise(start + kept, rest, MADV_NOHUGEPAGE);
#endif
  madvise(start + kept, rest, MADV_DONTNEED);
#endif
}

std::shared_ptr<std::byte> MapShared(int file, int64_t offset, size_t bytes) {
  const std::shared_ptr<std::byte> memory = MapAligned(bytes, PROT_NONE);
  const void* mapping =
      mmap(memory.get(), bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, offset);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  return memory;
}

void FreeShared([[maybe_unused]] std::byte* start, [[maybe_unused]] size_t bytes) {
#if defined(MADV_REMOVE)
  madvise(start, bytes, MADV_REMOVE);
#endif
}

void CollapseShared([[maybe_unused]] std::byte* start, [[maybe_unused]] size_t bytes) {
#if defined(__linux__)
  // Most systems give shared memory no huge pages unless told to collapse it, which Linux 6.1
  // added. That needs a page to start from. A refusal costs only speed.
  constexpr int kCollapse = 25;
  for (size_t at = 0; at + kHugePageBytes <= bytes; at += kHugePageBytes) {
    [[maybe_unused]] const std::byte touched = *static_cast<volatile std::byte*>(start + at);
    madvise(start + at, kHugePageBytes, kCollapse);
  }
#endif
}

bool BindMemory([[maybe_unused]] int node) {
#if defined(__linux__)
  constexpr int kBind = 2, kWordBits = 8 * sizeof(long), kMaxNodes = 1024;
  if (node < 0 || node >= kMaxNodes) return false;
  unsigned long mask[kMaxNodes / kWordBits] = {};
  mask[node / kWordBits] = 1ul << node % kWordBits;
  return syscall(SYS_set_mempolicy, kBind, mask, kMaxNodes + 1) == 0;
#else
  return false;
#endif
}

void ReadAhead([[maybe_unused]] int file, [[maybe_unused]] int64_t offset,
               [[maybe_unused]] size_t bytes) {
#if defined(POSIX_FADV_WILLNEED)
  posix_fadvise(file, offset, bytes, POSIX_FADV_WILLNEED);
#endif
}

}  // namespace moesplit
