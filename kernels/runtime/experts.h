// An expert layer in one call: gate, up, activation, down and the weighted sum.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <stdexcept>
#include <vector>

#include "runtime/cpu.h"
#include "runtime/expert_layer.h"
#include "runtime/memory.h"
#include "runtime/wire.h"

namespace moesplit {

// As it came off the wire: unchecked and unaligned.
struct ExpertRequest {
  int64_t layer, top_k;
  std::span<const std::byte> hidden;   // [tokens][hidden]
  std::span<const std::byte> ids;      // i32 [tokens][top_k]; -1 leaves a slot empty
  std::span<const std::byte> weights;  // f32 [tokens][top_k]
  DType dtype = DType::kF32, sum_dtype = DType::kF32;
  Strip strip = {};
};

struct LayerNotHere : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// The model's file cannot be read, or is not what it was.
struct Unreadable : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A node's layers, and the working memory that they share.
class Experts {
 public:
  static constexpr int kMaxTokens = 4096, kMaxTopK = 32;

  // Any thread may read these at any time.
  struct Counters {
    std::atomic<int> running = 0;  // calls that compute, or wait for their turn
    std::atomic<int64_t> exchanges = 0, busy_ns = 0, experts_from_file = 0;
  };

  Experts(std::shared_ptr<Cpu> cpu, const std::map<int64_t, std::shared_ptr<ExpertLayer>>& layers);

  // Of the answer. It refuses a request whose shapes are wrong.
  size_t SumBytes(const ExpertRequest& request) const;
  // Writes [tokens][hidden] sums, and returns the nanoseconds that it computed for. Callers on
  // several threads take turns. Throws Unreadable.
  int64_t Run(const ExpertRequest& request, std::span<std::byte> out);

  const Counters& counters() const { return counters_; }
  // How many tokens each of a layer's experts has had.
  std::vector<int64_t> TokenCounts(int64_t layer) const;

  std::atomic<bool> files_changed = false;  // set by whoever notices

 private:
  struct Entry {
    std::shared_ptr<ExpertLayer> layer;
    std::vector<std::atomic<int64_t>> tokens;
  };

  // One expert's pairs of a token and a weight, as a range of `tokens_` and `weights_`.
  struct Share {
    ExpertLayer::Slice slice;
    int first, count;
  };

  // Of one run of an expert's rows. Threads on other runs must not write to its cache line.
  struct alignas(64) Progress {
    int32_t panels = 0;
  };

  int Check(const ExpertRequest& request) const;
  void GroupByExpert(const ExpertRequest& request, Entry& entry);
  [[nodiscard]] ExpertLayer::Files OpenAbsent();
  void QuantizeInputs(const ExpertRequest& request, std::span<const int32_t> tokens, int thread);
  Share Within(const Share& share, int first, int end) const;
  const std::byte* Resident(const Share& share, Role role, int panel) const;
  void Multiply(const Share& share, Role role, int panel, const std::byte* next, int thread,
                float* products);
  void GateAndUp(const ExpertRequest& request, int tokens);
  void DownAndSum(int tokens, DType type, std::byte* out);

  std::shared_ptr<Cpu> cpu_;
  std::map<int64_t, Entry> layers_;
  Counters counters_;

  const ExpertLayer* layer_ = nullptr;  // the one being computed
  std::vector<Share> shares_;
  int largest_share_ = 0, widest_slice_ = 0;
  std::vector<int32_t> cursors_, tokens_;
  Counting counting_;
  std::vector<float> weights_;
  std::atomic<bool> unreadable_ = false;
  Scratch<uint8_t> input_states_;
  Scratch<Progress> panels_done_;
  Scratch<std::byte> gate_inputs_, up_inputs_, down_inputs_, spares_;
  const std::byte* inputs_[3] = {};  // by role
  Scratch<float> unpacked_, activations_, products_;
  Scratch<double> sums_;
};

}  // namespace moesplit
