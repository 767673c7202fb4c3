#include "runtime/matrix.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace moesplit {
namespace {

struct Format {
  const char* name;
  int block_columns;
  size_t file_bytes, panel_bytes;  // of one block
  void (*repack)(const std::byte* from, int rows, int blocks, std::byte* panel);
};

template <class Block>
void RepackPanel(const std::byte* from, int rows, int blocks, std::byte* panel) {
  auto* out = reinterpret_cast<typename Block::Layout*>(panel);
  for (int row = 0; row < rows; ++row) {
    for (int b = 0; b < blocks; ++b, from += sizeof(Block)) {
      Block block;
      std::memcpy(&block, from, sizeof(block));  // the file aligns tensors, not blocks
      block.Repack(out[b], row);
    }
  }
}

template <class... Blocks>
constexpr auto Describe(formats::List<Blocks...>) {
  return std::array{Format{Blocks::kName, Blocks::Layout::kColumns, sizeof(Blocks),
                           sizeof(typename Blocks::Layout), RepackPanel<Blocks>}...};
}

constexpr auto kFormats = Describe(formats::All{});

}  // namespace

std::vector<std::string> TensorTypes() {
  std::vector<std::string> names;
  for (const Format& format : kFormats) names.push_back(format.name);
  return names;
}

Matrix::Matrix(Cpu& cpu, const std::string& type, std::span<const std::byte> data, int count,
               int rows, int columns)
    : count_(count), rows_(rows), columns_(columns) {
  const auto format = std::find_if(kFormats.begin(), kFormats.end(),
                                   [&](const Format& known) { return type == known.name; });
  Require(format != kFormats.end(), "there is no kernel for the tensor type ", type);
  Require(count > 0 && rows > 0 && columns > 0 && count <= 1 << 12 && rows <= 1 << 22 &&
              columns <= 1 << 22,
          "a tensor cannot have the shape ", count, " x ", rows, " x ", columns);
  Require(columns % format->block_columns == 0, "rows of ", columns, " are not whole blocks of ",
          type, ", which hold ", format->block_columns);
  const int blocks = columns / format->block_columns;
  const size_t row_bytes = blocks * format->file_bytes;
  Require(data.size() == row_bytes * rows * count, "a ", type, " tensor of ", count, " x ", rows,
          " x ", columns, " takes ", row_bytes * rows * count, " bytes, not ", data.size());

  kernel_ = &cpu.kernels.matmul[format - kFormats.begin()];
  panel_bytes_ = blocks * format->panel_bytes;
  std::lock_guard lock(cpu.busy);
  memory_ = cpu.weights.Allocate(bytes());
  cpu.pool.Run(count * panels(), [&](int task, int) {
    const size_t matrix = task / panels();
    const int first = task % panels() * kPanelRows;
    format->repack(data.data() + (matrix * rows + first) * row_bytes,
                   std::min(kPanelRows, rows - first), blocks, memory_.get() + task * panel_bytes_);
  });
}

}  // namespace moesplit
