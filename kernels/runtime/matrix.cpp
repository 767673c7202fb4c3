#include "runtime/matrix.h"

#include <algorithm>

namespace moesplit {

Matrix::Matrix(Cpu& cpu, const std::string& type, std::span<const std::byte> data, int count,
               int rows, int columns, std::span<const std::byte> grid)
    : packing_(cpu, type, columns, grid), count_(count), rows_(rows), columns_(columns) {
  Require(count > 0 && rows > 0 && count <= 1 << 12 && rows <= 1 << 22,
          "a tensor cannot have the shape ", count, " x ", rows, " x ", columns);
  const size_t row_bytes = packing_.format().FileBytes(columns),
               file_bytes = row_bytes * rows * count;
  Require(data.size() == file_bytes, "a ", type, " tensor of ", count, " x ", rows, " x ", columns,
          " takes ", file_bytes, " bytes, not ", data.size());
  panel_bytes_ = packing_.format().PanelBytes(columns);

  std::lock_guard lock(cpu.busy);
  memory_ = cpu.weights.Allocate(bytes());
  cpu.pool.Run(count * panels(), [&](int task, int) {
    const size_t matrix = task / panels();
    const int first = task % panels() * kPanelRows;
    packing_.Repack(&data[(matrix * rows + first) * row_bytes], row_bytes,
                    std::min(kPanelRows, rows - first), columns,
                    memory_.get() + task * panel_bytes_);
  });
}

}  // namespace moesplit
