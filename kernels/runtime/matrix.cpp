#include "runtime/matrix.h"

#include <algorithm>

#include "runtime/format.h"

namespace moesplit {

Matrix::Matrix(Cpu& cpu, const std::string& type, std::span<const std::byte> data, int count,
               int rows, int columns, std::span<const std::byte> grid, size_t gap_bytes)
    : count_(count), rows_(rows), columns_(columns) {
  Require(count > 0 && rows > 0 && count <= 1 << 12 && rows <= 1 << 22,
          "a tensor cannot have the shape ", count, " x ", rows, " x ", columns);
  const Format& format = Format::Of(type, columns);
  const size_t row_bytes = format.FileBytes(columns), stride = row_bytes * rows + gap_bytes;
  const size_t file_bytes = stride * count - gap_bytes;
  Require(data.size() == file_bytes, "a ", type, " tensor of ", count, " x ", rows, " x ", columns,
          " takes ", file_bytes, " bytes, not ", data.size());
  kernel_ = &cpu.kernels.formats[format.index()];
  panel_bytes_ = format.PanelBytes(columns);

  std::lock_guard lock(cpu.busy);
  if (const std::vector<uint16_t> entries = format.pack_grid(grid); !entries.empty()) {
    grid_ = cpu.weights.Allocate(entries.size() * sizeof(uint16_t));  // aligned, for whole vectors
    std::ranges::copy(entries, reinterpret_cast<uint16_t*>(grid_.get()));
  }
  memory_ = cpu.weights.Allocate(bytes());
  cpu.pool.Run(count * panels(), [&](int task, int) {
    const size_t matrix = task / panels();
    const int first = task % panels() * kPanelRows;
    for (int row = first; row < std::min(rows, first + kPanelRows); ++row) {
      format.repack(&data[matrix * stride + row * row_bytes], columns, row - first,
                    memory_.get() + task * panel_bytes_);
    }
  });
}

}  // namespace moesplit
