#include "runtime/packing.h"

#include <algorithm>

namespace moesplit {

Packing::Packing(Cpu& cpu, const std::string& type, int columns, std::span<const std::byte> grid)
    : format_(&Format::Of(type, columns)),
      kernel_(&cpu.kernels.formats[format_->index()]),
      input_bytes_(kernel_->form.Bytes(columns)) {
  if (const std::vector<uint16_t> entries = format_->pack_grid(grid); !entries.empty()) {
    std::lock_guard lock(cpu.busy);
    grid_ = cpu.weights.Allocate(entries.size() * sizeof(uint16_t));  // aligned, for whole vectors
    std::ranges::copy(entries, reinterpret_cast<uint16_t*>(grid_.get()));
  }
}

}  // namespace moesplit
