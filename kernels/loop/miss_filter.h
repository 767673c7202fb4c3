// Stands between a step and the nodes, and passes on only the choices that a device's cache lacks.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "loop/exchanger.h"
#include "runtime/memory.h"

namespace moesplit {

// For one thread, with one exchange in flight at a time.
class MissFilter : public Exchanger {
 public:
  // Both arrays are [layers][experts], for these `layers`, and stay the caller's. A slot is
  // negative for an expert that is not cached. `uses` gains one for each choice that is counted.
  MissFilter(std::vector<int> layers, int experts, std::span<const int32_t> slots,
             std::span<int32_t> uses);

  // Only the rows that need logits are counted, so that a prompt weighs no more than a token.
  void StartStep(Exchanger& nodes, std::span<const int32_t> output_rows);
  // A token without a miss gets zeros, and a layer without one reaches no node.
  std::unique_ptr<Pending> Send(const RoutedTokens& routed) override;
  // Send does this too. `ids` is [tokens][top_k].
  void Count(int layer, std::span<const int32_t> ids, int top_k);

  std::atomic<int64_t> hits = 0, misses = 0;

 private:
  class Scatter;

  // In both arrays.
  size_t IndexOf(int layer, int32_t expert) const;

  std::vector<int> layers_;
  int experts_;
  std::span<const int32_t> slots_;
  std::span<int32_t> uses_;
  Exchanger* nodes_ = nullptr;
  std::vector<int32_t> output_rows_;
  // Of the exchange in flight: the rows with a miss, and what is sent for them.
  std::vector<int32_t> rows_, ids_;
  Scratch<float> hidden_, weights_;
};

}  // namespace moesplit
