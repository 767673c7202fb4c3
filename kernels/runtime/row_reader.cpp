#include "runtime/row_reader.h"

#include <algorithm>
#include <cstring>

#include "runtime/check.h"

namespace moesplit {

RowReader::RowReader(const Kernels& kernels, const std::string& type, int file, int64_t offset,
                     int rows, int columns, std::span<const std::byte> grid)
    : format_(Format::Of(type, columns)),
      kernels_(kernels.formats[format_.index()]),
      grid_(format_.pack_grid(grid)),
      offset_(offset),
      rows_(rows),
      columns_(columns),
      file_(file) {}

void RowReader::Read(std::span<const int32_t> ids, float scale, std::span<std::byte> out) const {
  Require(out.size() == ids.size() * columns_ * sizeof(float), "the output has the wrong size");
  const size_t row_bytes = format_.FileBytes(columns_);
  std::vector<std::byte> bytes(row_bytes * std::min<size_t>(kPanelRows, ids.size()));
  for (size_t first = 0; first < ids.size(); first += kPanelRows) {
    const int rows = static_cast<int>(std::min<size_t>(kPanelRows, ids.size() - first));
    for (int row = 0; row < rows; ++row) {
      const int id = ids[first + row];
      Require(id >= 0 && id < rows_, "row ", id, " does not exist");
      Require(file_.Read(offset_ + id * row_bytes, row_bytes, &bytes[row * row_bytes]), "row ", id,
              " can no longer be read from the file");
    }
    Decode(bytes.data(), rows, scale, &out[first * columns_ * sizeof(float)]);
  }
}

void RowReader::Announce(std::span<const int32_t> ids) const {
  const size_t row_bytes = format_.FileBytes(columns_);
  for (const int32_t id : ids) file_.Announce(offset_ + id * row_bytes, row_bytes);
}

// Rows go through a small panel, so that no format needs a decoder of its own.
void RowReader::Decode(const std::byte* from, int rows, float scale, std::byte* out) const {
  constexpr int kColumns = 256;
  alignas(64) FloatColumn<float> widest_panel[kColumns], decoded[kColumns];
  auto* panel = reinterpret_cast<std::byte*>(widest_panel);
  for (int column = 0; column < columns_; column += kColumns) {
    const int count = std::min(kColumns, columns_ - column);
    std::memset(panel, 0, format_.PanelBytes(count));
    for (int row = 0; row < rows; ++row) {
      format_.repack(from + format_.FileBytes(row * columns_ + column), count, row, panel);
    }
    kernels_.decode(panel, grid_.data(), count, rows, decoded);
    for (int row = 0; row < rows; ++row) {
      for (int i = 0; i < count; ++i) {
        const float value = decoded[i].rows[row] * scale;
        std::memcpy(out + (row * columns_ + column + i) * sizeof(float), &value, sizeof(float));
      }
    }
  }
}

}  // namespace moesplit
