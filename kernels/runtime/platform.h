// Everything that depends on the operating system or asks the CPU what it is.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

namespace moesplit {

constexpr size_t kHugePageBytes = 2 << 20;

struct CpuFeatures {
  bool avx2 = false, avx_vnni = false, avx512 = false, avx512_vnni = false, neon_dot = false;
};

CpuFeatures DetectCpu();

// Keeps the calling thread on these logical CPUs, where the system allows it.
void PinThread(const std::vector<int>& cpus);

// Zeroed memory that takes no room until it is touched, on huge pages where those exist.
std::shared_ptr<std::byte> Reserve(size_t bytes);

// Of memory from Reserve, gives back all beyond the first `used` bytes, and lets no huge page reach
// past them. What lies there is lost.
void Trim(std::byte* start, size_t used, size_t bytes);

// A part of a memory file, for reading and writing. `offset` is a multiple of a huge page.
std::shared_ptr<std::byte> MapShared(int file, int64_t offset, size_t bytes);

// Of memory from MapShared, puts the whole huge pages among the first bytes on such, where it can.
void CollapseShared(std::byte* start, size_t bytes);

// Of memory from MapShared, gives back whole pages. They then read as zeros, in every process.
void FreeShared(std::byte* start, size_t bytes);

// Makes this thread, and those that it starts, take memory from one NUMA node. Says if that worked.
bool BindMemory(int node);

void ReadAhead(int file, int64_t offset, size_t bytes);

inline void SpinPause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace moesplit
