// How one tensor type is repacked into panels, and multiplied from them.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>

#include "kernels.h"
#include "runtime/cpu.h"
#include "runtime/format.h"

namespace moesplit {

class Packing {
 public:
  // For rows of up to `columns`. `grid` is the table of a type that has one, as [entries][width]
  // int8.
  Packing(Cpu& cpu, const std::string& type, int columns, std::span<const std::byte> grid);

  const Format& format() const { return *format_; }
  const ActivationForm& form() const { return kernel_->form; }
  size_t input_bytes() const { return input_bytes_; }

  // Fills a panel of zeros from up to 32 rows of the file, which lie `row_bytes` apart.
  void Repack(const std::byte* from, size_t row_bytes, int rows, int columns,
              std::byte* panel) const {
    for (int row = 0; row < rows; ++row)
      format_->repack(from + row * row_bytes, columns, row, panel);
  }

  // See PanelProduct.
  void Multiply(const std::byte* panel, const std::byte* next_panel, int columns,
                const std::byte* inputs, std::span<const int32_t> ids, float* out,
                size_t out_stride) const {
    kernel_->multiply({panel, next_panel, reinterpret_cast<const uint16_t*>(grid_.get()), columns,
                       inputs, input_bytes_, ids.data(), static_cast<int>(ids.size()), out,
                       out_stride});
  }

 private:
  const Format* format_;
  const FormatKernels* kernel_;
  size_t input_bytes_;
  std::shared_ptr<std::byte> grid_;
};

}  // namespace moesplit
