// The graph's ops that look back at a sequence's latest rows.
#include <algorithm>

#include "runtime/check.h"
#include "runtime/graph.h"

namespace moesplit {
namespace {

constexpr int kMaxPooled = 512;  // rows
constexpr int kWholeVectors = 16;

}  // namespace

PastRows Graph::RowsOf(const Past& past) const {
  const auto& [x, history] = past;
  Require(history.states == step_.state_count, "the states belong to another graph");
  Require(x.width == history.width && !x.per_output, "the rows do not fit their history");
  return {x.data(), history};
}

void Graph::Remember(const Past& past) {
  recorded_.push_back([this, rows = RowsOf(past)] { rows.Remember(cpu_->pool, step_); });
}

Tensor Graph::Convolve(const Past& past, std::vector<float> taps, int dilation) {
  const PastRows rows = RowsOf(past);
  const int width = rows.history.width, count = static_cast<int>(taps.size()) / width;
  Require(width % kWholeVectors == 0 && count >= 1 && count <= DeltaLayer::kMaxTaps &&
              dilation > 0 && (count - 1) * dilation <= rows.history.rows,
          "cannot convolve rows of ", width, " with ", count, " taps");
  const Tensor y = Empty(width, false);
  RecordRows(y, count * width, [=, this, out = y.data()](size_t row) {
    const int token = static_cast<int>(row);
    const int used = std::min(count, step_.positions[token] / dilation + 1);
    const float* inputs[DeltaLayer::kMaxTaps];
    for (int i = 0; i < used; ++i) inputs[i] = rows.Row(step_, token, (used - 1 - i) * dilation);
    cpu_->kernels.convolve(inputs, &taps[(count - used) * width], width, used, nullptr, width, 0,
                           out + row * width);
  });
  return y;
}

Tensor Graph::PoolGroups(const Past& values, const std::optional<Past>& logits,
                         std::vector<float> biases, int ratio, bool overlaps) {
  const PastRows rows = RowsOf(values), logit_rows = RowsOf(logits.value_or(values));
  const int width = rows.history.width, size = width >> overlaps, members = ratio << overlaps;
  Require(size % kWholeVectors == 0 && ratio > 0 && members <= kMaxPooled &&
              members <= 1 + std::min(rows.history.rows, logit_rows.history.rows) &&
              logit_rows.history.width == width &&
              std::ssize(biases) == (logits ? ratio * width : 0),
          "cannot pool ", members, " rows of ", size);
  const Tensor y = Empty(size, false);
  RecordRows(y, 4 * width, [=, this, out = y.data()](size_t row) {
    const int token = static_cast<int>(row), length = step_.positions[token] + 1;
    if (length % ratio) {
      std::fill_n(out + row * size, size, 0.0f);
      return;
    }
    PooledRow pooled[kMaxPooled];
    const int count = std::min(members, length);
    for (int age = 0; age < count; ++age) {
      const int column = overlaps && age < ratio ? size : 0;
      pooled[age] = {rows.Row(step_, token, age) + column, nullptr, nullptr};
      if (biases.empty()) continue;
      pooled[age].logits = logit_rows.Row(step_, token, age) + column;
      pooled[age].biases = &biases[(ratio - 1 - age % ratio) * width + column];
    }
    cpu_->kernels.pool(pooled, count, size, out + row * size);
  });
  return y;
}

void Graph::StoreEntries(const Tensor& x, const Entries& entries) {
  Require(x.width == entries.size() && !x.per_output && entries.pages() == step_.page_count,
          "the rows do not fit the entries");
  RecordRows(x, x.width, [=, this, in = x.data()](size_t row) {
    const int position = step_.positions[row];
    if ((position + 1) % entries.ratio()) return;
    entries.Store(cpu_->kernels, step_.PagesOf(step_.sequence_of[row]), position / entries.ratio(),
                  in + row * entries.size());
  });
}

Tensor Graph::PreviousRows(const Past& past) {
  const PastRows rows = RowsOf(past);
  const int width = rows.history.width;
  const Tensor y = Empty(width, false);
  RecordRows(y, width, [=, this, out = y.data()](size_t row) {
    if (const float* previous = rows.Row(step_, static_cast<int>(row), 1)) {
      std::copy_n(previous, width, out + row * width);
    } else {
      std::fill_n(out + row * width, width, 0.0f);
    }
  });
  return y;
}

Tensor Graph::PreviousEntries(const Entries& entries) {
  Require(entries.ratio() == 1 && entries.pages() == step_.page_count,
          "each token must have an entry");
  const int width = entries.size();
  const Tensor y = Empty(width, false);
  RecordRows(y, width, [=, this, out = y.data()](size_t row) {
    if (const int position = step_.positions[row]) {
      entries.Read(step_.PagesOf(step_.sequence_of[row]), position - 1, out + row * width);
    } else {
      std::fill_n(out + row * width, width, 0.0f);
    }
  });
  return y;
}

}  // namespace moesplit
