// Reads single rows of a tensor that stays in its file, such as the embeddings.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "kernels.h"
#include "runtime/file.h"
#include "runtime/format.h"

namespace moesplit {

class RowReader {
 public:
  // Keeps a descriptor of its own. `grid` is as for a Packing.
  RowReader(const Kernels& kernels, const std::string& type, int file, int64_t offset, int rows,
            int columns, std::span<const std::byte> grid);

  // Writes these rows times `scale`, as f32 [ids][columns].
  void Read(std::span<const int32_t> ids, float scale, std::span<std::byte> out) const;
  // Starts the disk on these rows, so that it can read them side by side.
  void Announce(std::span<const int32_t> ids) const;

 private:
  void Decode(const std::byte* from, int rows, float scale, std::byte* out) const;

  const Format& format_;
  const FormatKernels& kernels_;
  std::vector<uint16_t> grid_;
  int64_t offset_;
  int rows_, columns_;
  File file_;
};

}  // namespace moesplit
