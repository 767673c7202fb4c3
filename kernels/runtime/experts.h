// An expert layer in one call: gate, up, activation, down and the weighted sum.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "runtime/cpu.h"
#include "runtime/matrix.h"
#include "runtime/memory.h"

namespace moesplit {

// As it came off the wire: unchecked and unaligned.
struct ExpertRequest {
  int64_t layer, top_k;
  std::span<const std::byte> hidden;   // f32 [tokens][hidden]
  std::span<const std::byte> ids;      // i32 [tokens][top_k]; -1 leaves a slot empty
  std::span<const std::byte> weights;  // f32 [tokens][top_k]
};

struct ExpertWeights {
  Matrix gate, up, down;
  Activation activation = Activation::kSwiGlu;
  // Each is empty, or [experts][rows] of its matrix.
  std::vector<float> gate_bias = {}, up_bias = {}, down_bias = {};
};

// A node's layers, and the working memory that they share.
class Experts {
 public:
  static constexpr int kMaxTokens = 4096, kMaxTopK = 32;

  explicit Experts(std::shared_ptr<Cpu> cpu) : cpu_(std::move(cpu)) {}

  void AddLayer(int index, ExpertWeights weights);

  // Writes [tokens][hidden] sums, as f64 if `wide` and else as f32. Returns the nanoseconds that it
  // computed for. Callers on several threads take turns.
  int64_t Run(const ExpertRequest& request, bool wide, std::span<std::byte> out);

 private:
  using Layer = ExpertWeights;  // with each expert's biases padded to whole panels

  // One expert's pairs of a token and a weight, as a range of `tokens_` and `weights_`.
  struct Share {
    int expert, first, count;
  };

  const Layer& Check(const ExpertRequest& request) const;
  void GroupByExpert(const ExpertRequest& request, int experts);
  void QuantizeInputs(const Layer& layer, const std::byte* hidden, std::span<const int32_t> tokens,
                      int thread);
  Share Within(const Share& share, int first, int end) const;
  void AddBias(const std::vector<float>& bias, const Matrix& matrix, const Share& share, int panel,
               float* products) const;
  void GateAndUp(const Layer& layer, const std::byte* hidden, int tokens);
  void DownAndSum(const Layer& layer, int tokens, bool wide, std::byte* out);

  std::shared_ptr<Cpu> cpu_;
  std::map<int64_t, Layer> layers_;

  std::vector<Share> shares_;
  int largest_share_ = 0;
  std::vector<int32_t> cursors_, tokens_;
  Counting counting_;
  std::vector<float> weights_;
  Scratch<uint8_t> input_states_;
  Scratch<int32_t> panels_done_;
  Scratch<std::byte> gate_inputs_, up_inputs_, down_inputs_;
  Scratch<float> activations_, products_;
  Scratch<double> sums_;
};

}  // namespace moesplit
