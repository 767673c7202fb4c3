#include "runtime/format.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "formats/all.h"
#include "runtime/check.h"

namespace moesplit {
namespace {

template <class Block>
void RepackRow(const std::byte* from, int columns, int row, std::byte* panel) {
  auto* out = reinterpret_cast<typename Block::Layout*>(panel);
  for (int b = 0; b < columns / Block::Layout::kColumns; ++b, from += sizeof(Block)) {
    Block block;
    std::memcpy(&block, from, sizeof(block));  // the file aligns tensors, not blocks
    block.Repack(out[b], row);
  }
}

template <class Layout>
std::vector<uint16_t> PackGrid(const Layout*, std::span<const std::byte>) {
  return {};
}

template <class Grid>
std::vector<uint16_t> PackGrid(const GridBlock<Grid>*, std::span<const std::byte> values) {
  Require(values.size() == Grid::kEntries * Grid::kWidth, "the type's table has the wrong size");
  std::vector<uint16_t> entries(Grid::kEntries);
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
                           sizeof(typename Blocks::Layout), RepackRow<Blocks>,
                           PackGridOf<Blocks>}...};
}

constexpr auto kFormats = Describe(formats::All{});

}  // namespace

const Format& Format::Of(const std::string& type, int columns) {
  const auto format = std::find_if(kFormats.begin(), kFormats.end(),
                                   [&](const Format& known) { return type == known.name; });
  Require(format != kFormats.end(), "there is no kernel for the tensor type ", type);
  Require(columns > 0 && columns <= 1 << 22, "a tensor cannot have rows of ", columns);
  Require(columns % format->block_columns == 0, "rows of ", columns, " are not whole blocks of ",
          type, ", which hold ", format->block_columns);
  return *format;
}

size_t Format::index() const { return this - kFormats.data(); }

std::vector<std::string> TensorTypes() {
  std::vector<std::string> names;
  for (const Format& format : kFormats) names.push_back(format.name);
  return names;
}

}  // namespace moesplit
