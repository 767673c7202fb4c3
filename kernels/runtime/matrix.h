// Weights, repacked from a GGUF tensor into panels.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "kernels.h"
#include "runtime/check.h"
#include "runtime/cpu.h"
#include "runtime/packing.h"

namespace moesplit {

// `count` matrices of one shape, such as one for each head. Copies share the weights.
class Matrix {
 public:
  // `data` is [count][rows][columns] as the file has it, and is not needed afterwards. `grid` is
  // as for a Packing.
  Matrix(Cpu& cpu, const std::string& type, std::span<const std::byte> data, int count, int rows,
         int columns, std::span<const std::byte> grid);

  int count() const { return count_; }
  int rows() const { return rows_; }
  int columns() const { return columns_; }
  int panels() const { return CeilDiv(rows_, kPanelRows); }  // the last is padded with zeros
  size_t bytes() const { return panel_bytes_ * panels() * count_; }
  const ActivationForm& form() const { return packing_.form(); }
  size_t input_bytes() const { return packing_.input_bytes(); }

  const std::byte* Panel(int matrix, int panel) const {
    return memory_.get() + (static_cast<size_t>(matrix) * panels() + panel) * panel_bytes_;
  }

  // See PanelProduct.
  void Multiply(const std::byte* panel, const std::byte* next_panel, const std::byte* inputs,
                std::span<const int32_t> ids, float* out, size_t out_stride) const {
    packing_.Multiply(panel, next_panel, columns_, inputs, ids, out, out_stride);
  }

 private:
  Packing packing_;
  int count_, rows_, columns_;
  size_t panel_bytes_;
  std::shared_ptr<std::byte> memory_;
};

}  // namespace moesplit
