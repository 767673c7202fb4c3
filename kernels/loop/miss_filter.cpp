#include "loop/miss_filter.h"

#include <algorithm>
#include <utility>

#include "runtime/check.h"

namespace moesplit {
namespace {

const float* Gather(const float* array, size_t width, std::span<const int32_t> rows,
                    Scratch<float>& spare) {
  float* to = spare.Fit(rows.size() * width);
  for (const int32_t row : rows) to = std::copy_n(array + row * width, width, to);
  return spare.data();
}

}  // namespace

// Receives the sums of the rows that were sent at the start of the array, and then spreads them.
class MissFilter::Scatter : public Pending {
 public:
  Scatter(const RoutedTokens& routed, std::span<const int32_t> rows, std::unique_ptr<Pending> sent)
      : tokens_(routed.tokens), width_(routed.width), rows_(rows), sent_(std::move(sent)) {}

  void Receive(float* sums) override {
    if (sent_) sent_->Receive(sums);
    int left = static_cast<int>(rows_.size());
    for (int row = tokens_ - 1; row >= left; --row) {
      if (left > 0 && rows_[left - 1] == row) {
        std::copy_n(sums + --left * width_, width_, sums + row * width_);
      } else {
        std::fill_n(sums + row * width_, width_, 0.0f);
      }
    }
  }

 private:
  int tokens_;
  size_t width_;
  std::span<const int32_t> rows_;
  std::unique_ptr<Pending> sent_;
};

MissFilter::MissFilter(std::vector<int> layers, int experts, std::span<const int32_t> slots,
                       std::span<int32_t> uses)
    : layers_(std::move(layers)), experts_(experts), slots_(slots), uses_(uses) {
  Require(experts > 0 && slots.size() == uses.size() && slots.size() == layers_.size() * experts &&
              std::ranges::is_sorted(layers_),
          "the slots and the uses do not fit the layers");
}

void MissFilter::StartStep(Exchanger& nodes, std::span<const int32_t> output_rows) {
  nodes_ = &nodes;
  output_rows_.assign(output_rows.begin(), output_rows.end());
}

size_t MissFilter::IndexOf(int layer, int32_t expert) const {
  const size_t row = std::ranges::lower_bound(layers_, layer) - layers_.begin();
  Require(row < layers_.size() && layers_[row] == layer, "layer ", layer, " has no experts");
  Require(expert >= 0 && expert < experts_, "expert ", expert, " does not exist");
  return row * experts_ + expert;
}

void MissFilter::Count(int layer, std::span<const int32_t> ids, int top_k) {
  const size_t tokens = ids.size() / top_k;
  int found = 0;
  for (size_t output = 0; output < output_rows_.size(); ++output) {
    // The last layer has only those rows.
    const size_t row = output_rows_.size() == tokens ? output : output_rows_[output];
    Require(row < tokens, "the step has no row ", row);
    for (const int32_t id : ids.subspan(row * top_k, top_k)) {
      const size_t index = IndexOf(layer, id);
      ++uses_[index];
      found += slots_[index] >= 0;
    }
  }
  hits += found;
  misses += output_rows_.size() * top_k - found;
}

std::unique_ptr<Pending> MissFilter::Send(const RoutedTokens& routed) {
  Require(nodes_ != nullptr, "no step has started");
  const std::span ids(routed.ids, static_cast<size_t>(routed.tokens) * routed.top_k);
  Count(routed.layer, ids, routed.top_k);
  rows_.clear();
  ids_.clear();
  for (int row = 0; row < routed.tokens; ++row) {
    bool has_miss = false;
    for (const int32_t id : ids.subspan(row * routed.top_k, routed.top_k)) {
      const bool is_miss = slots_[IndexOf(routed.layer, id)] < 0;
      ids_.push_back(is_miss ? id : -1);
      has_miss |= is_miss;
    }
    if (has_miss) rows_.push_back(row);
    ids_.resize(rows_.size() * routed.top_k);
  }
  if (rows_.empty()) return std::make_unique<Scatter>(routed, rows_, nullptr);

  RoutedTokens missed = routed;
  missed.tokens = static_cast<int>(rows_.size());
  missed.ids = ids_.data();
  if (missed.tokens < routed.tokens) {
    missed.hidden = Gather(routed.hidden, routed.width, rows_, hidden_);
    missed.weights = Gather(routed.weights, routed.top_k, rows_, weights_);
  }
  return std::make_unique<Scatter>(routed, rows_, nodes_->Send(missed));
}

}  // namespace moesplit
