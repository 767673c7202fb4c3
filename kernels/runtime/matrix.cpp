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
  std::vector<uint16_t> (*pack_grid)(std::span<const std::byte> values);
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

template <class Layout>
std::vector<uint16_t> PackGrid(const Layout*, std::span<const std::byte>) {
  return {};
}

template <class Grid>
std::vector<uint16_t> PackGrid(const GridBlock<Grid>*, std::span<const std::byte> values) {
  Require(values.size() == Grid::kEntries * Grid::kWidth, "the type's table has the wrong size");
  std::vector<uint16_t> entries(Grid::kEntries + 1);
  for (int i = 0; i < Grid::kEntries; ++i) {
    const int entry =
        GridBlock<Grid>::PackEntry(reinterpret_cast<const int8_t*>(&values[i * Grid::kWidth]));
    Require(entry >= 0, "entry ", i, " of the type's table has an unknown value");
    entries[i] = static_cast<uint16_t>(entry);
  }
  return entries;
}

template <class Block>
std::vector<uint16_t> PackGridOf(std::span<const std::byte> values) {
  return PackGrid(static_cast<const typename Block::Layout*>(nullptr), values);
}

template <class... Blocks>
constexpr auto Describe(formats::List<Blocks...>) {
  return std::array{Format{Blocks::kName, Blocks::Layout::kColumns, sizeof(Blocks),
                           sizeof(typename Blocks::Layout), RepackPanel<Blocks>,
                           PackGridOf<Blocks>}...};
}

constexpr auto kFormats = Describe(formats::All{});

}  // namespace

std::vector<std::string> TensorTypes() {
  std::vector<std::string> names;
  for (const Format& format : kFormats) names.push_back(format.name);
  return names;
}

Matrix::Matrix(Cpu& cpu, const std::string& type, std::span<const std::byte> data, int count,
               int rows, int columns, std::span<const std::byte> grid)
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
  if (const std::vector<uint16_t> entries = format->pack_grid(grid); !entries.empty()) {
    grid_ = cpu.weights.Allocate(entries.size() * sizeof(uint16_t));
    std::memcpy(grid_.get(), entries.data(), entries.size() * sizeof(uint16_t));
  }
  memory_ = cpu.weights.Allocate(bytes());
  cpu.pool.Run(count * panels(), [&](int task, int) {
    const size_t matrix = task / panels();
    const int first = task % panels() * kPanelRows;
    format->repack(data.data() + (matrix * rows + first) * row_bytes,
                   std::min(kPanelRows, rows - first), blocks, memory_.get() + task * panel_bytes_);
  });
}

}  // namespace moesplit
