// The GGUF types, by name.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace moesplit {

struct Format {
  // Checks that the type can have rows of this length.
  static const Format& Of(const std::string& type, int columns);

  size_t FileBytes(int columns) const { return columns / block_columns * block_file_bytes; }
  size_t PanelBytes(int columns) const { return columns / block_columns * block_panel_bytes; }
  // Its place in Kernels::formats.
  size_t index() const;

  const char* name;
  int block_columns;
  size_t block_file_bytes, block_panel_bytes;
  // Moves `columns` values from the file into one row of a panel that started out as zeros.
  void (*repack)(const std::byte* from, int columns, int row, std::byte* panel);
  // The kernels' form of the type's table, from [entries][width] int8. Empty if it has none.
  std::vector<uint16_t> (*pack_grid)(std::span<const std::byte> values);
};

// The names of those that have kernels.
std::vector<std::string> TensorTypes();

}  // namespace moesplit
