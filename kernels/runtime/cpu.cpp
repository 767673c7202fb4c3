#include "runtime/cpu.h"

#include "runtime/check.h"
#include "runtime/platform.h"

namespace moesplit {

extern const Kernels kAvx512Kernels, kAvx512BwKernels, kAvxVnniKernels, kAvx2Kernels, kNeonKernels,
    kPortableKernels;

namespace {

struct Isa {
  const char* name;
  const Kernels* kernels;
};

std::vector<Isa> Supported() {
  [[maybe_unused]] const CpuFeatures cpu = DetectCpu();
  std::vector<Isa> isas;
#if defined(MOESPLIT_HAS_avx512)
  if (cpu.avx512_vnni) isas.push_back({"avx512", &kAvx512Kernels});
#endif
#if defined(MOESPLIT_HAS_avx512bw)
  if (cpu.avx512) isas.push_back({"avx512bw", &kAvx512BwKernels});
#endif
#if defined(MOESPLIT_HAS_avx_vnni)
  if (cpu.avx_vnni) isas.push_back({"avx-vnni", &kAvxVnniKernels});
#endif
#if defined(MOESPLIT_HAS_avx2)
  if (cpu.avx2) isas.push_back({"avx2", &kAvx2Kernels});
#endif
#if defined(MOESPLIT_HAS_neon)
  if (cpu.neon_dot) isas.push_back({"neon", &kNeonKernels});
#endif
  isas.push_back({"portable", &kPortableKernels});
  return isas;
}

int CheckThreads(int threads, size_t cores) {
  Require(threads >= 1 && threads <= 1024, "threads must be from 1 to 1024, not ", threads);
  Require(cores == 0 || cores == static_cast<size_t>(threads), "give one core for each thread");
  return threads;
}

}  // namespace

std::vector<std::string> AvailableIsas() {
  std::vector<std::string> names;
  for (const Isa& isa : Supported()) names.push_back(isa.name);
  return names;
}

const Kernels& FindKernels(const std::string& name) {
  for (const Isa& isa : Supported()) {
    if (name == isa.name) return *isa.kernels;
  }
  Refuse("this CPU does not run the instruction set '", name, "'");
}

Cpu::Cpu(const std::string& isa, int threads, const std::vector<std::vector<int>>& cores)
    : kernels(FindKernels(isa)), pool(CheckThreads(threads, cores.size()), cores) {}

}  // namespace moesplit
