#include "runtime/graph.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/check.h"
#include "runtime/platform.h"

namespace moesplit {

// Recorded ops hold bare pointers, never a Tensor, which would keep its buffer from being reused.

Graph::Graph(std::shared_ptr<Cpu> cpu, int max_tokens, int max_outputs, int page_count,
             int state_count, int window_page_count)
    : cpu_(std::move(cpu)),
      step_{max_tokens, max_outputs, page_count, state_count, window_page_count} {
  Require(max_tokens > 0 && max_outputs > 0 && page_count > 0, "a graph's limits must be positive");
}

void Graph::OpList::Launch() {
  std::lock_guard lock(graph_->cpu_->busy);
  for (const auto& op : ops_) op();
}

Graph::OpList Graph::Cut() {
  OpList segment;
  segment.graph_ = shared_from_this();
  segment.ops_.swap(recorded_);
  return segment;
}

Tensor Graph::Empty(int width, bool per_output) {
  Require(width > 0, "a tensor cannot be ", width, " wide");
  Tensor tensor = {nullptr, width, per_output};
  const size_t bytes = sizeof(float) * width * Capacity(tensor);
  auto buffer = std::ranges::find_if(
      buffers_, [&](const Buffer& known) { return known.bytes == bytes && known.lease.expired(); });
  if (buffer == buffers_.end()) buffer = buffers_.insert(buffer, {Reserve(bytes), bytes, {}});
  buffer->lease = tensor.lease = {reinterpret_cast<float*>(buffer->memory.get()), [](float*) {}};
  return tensor;
}

Tensor Graph::RmsNorm(const Tensor& x, std::vector<float> weights, float epsilon) {
  const int width = x.width, run = static_cast<int>(weights.size());
  Require(run > 0 && width % run == 0, "cannot normalise rows of ", width, " in runs of ", run);
  const Tensor y = Empty(width, x.per_output);
  RecordRows(x, width, [=, this, in = x.data(), out = y.data()](size_t row) {
    for (size_t at = row * width; at < (row + 1) * width; at += run) {
      cpu_->kernels.rms_norm(in + at, weights.data(), epsilon, run, out + at);
    }
  });
  return y;
}

std::vector<Tensor> Graph::Project(const Tensor& x, const std::vector<Matrix>& weights) {
  Require(!weights.empty() && weights.size() <= Projection::kMaxParts, "a projection takes 1 to ",
          Projection::kMaxParts, " matrices");
  std::vector<Tensor> outputs;
  std::vector<Projected> parts;
  for (const Matrix& matrix : weights) {
    Require(matrix.columns() == x.width && matrix.count() == 1, "a matrix of ", matrix.columns(),
            " columns cannot take rows of ", x.width);
    outputs.push_back(Empty(matrix.rows(), x.per_output));
    parts.push_back({matrix, outputs.back().data()});
  }
  recorded_.push_back([=, this, in = x.data(), per_output = x.per_output] {
    projection_.Run(*cpu_, in, Rows(per_output), parts);
  });
  return outputs;
}

Tensor Graph::ProjectHeads(const Tensor& x, const Matrix& weights) {
  Require(weights.count() * weights.columns() == x.width, weights.count(), " matrices of ",
          weights.columns(), " columns cannot take rows of ", x.width);
  const Tensor y = Empty(weights.count() * weights.rows(), x.per_output);
  recorded_.push_back([=, this, in = x.data(), out = y.data(), per_output = x.per_output] {
    projection_.RunHeads(*cpu_, in, Rows(per_output), {weights, out});
  });
  return y;
}

Tensor Graph::AddBias(const Tensor& x, std::vector<float> bias) {
  Require(std::ssize(bias) == x.width, "a bias of ", bias.size(), " cannot join rows of ", x.width);
  const int width = x.width;
  const Tensor y = Empty(width, x.per_output);
  RecordRows(x, width, [=, this, in = x.data(), out = y.data()](size_t row) {
    cpu_->kernels.add_scaled(in + row * width, bias.data(), 1, width, out + row * width);
  });
  return y;
}

Tensor Graph::Center(const Tensor& x) {
  const int width = x.width;
  const Tensor y = Empty(width, x.per_output);
  RecordRows(x, width, [=, in = x.data(), out = y.data()](size_t row) {
    const float* first = in + row * width;
    const float mean = std::accumulate(first, first + width, 0.0f) / width;
    std::transform(first, first + width, out + row * width, [=](float v) { return v - mean; });
  });
  return y;
}

Tensor Graph::Scale(const Tensor& x, float factor) {
  const size_t width = x.width;
  const Tensor y = Empty(x.width, x.per_output);
  RecordRows(x, x.width, [=, this, in = x.data(), out = y.data()](size_t row) {
    cpu_->kernels.scale(in + row * width, factor, width, out + row * width);
  });
  return y;
}

Tensor Graph::SoftCap(const Tensor& x, float cap) {
  const int width = x.width;
  const Tensor y = Empty(width, x.per_output);
  RecordRows(x, width, [=, this, in = x.data(), out = y.data()](size_t row) {
    cpu_->kernels.soft_cap(in + row * width, cap, width, out + row * width);
  });
  return y;
}

Tensor Graph::Activate(Gating gating, const Tensor& gate, const Tensor& up) {
  Require(gate.width == up.width && gate.per_output == up.per_output,
          "gate and up differ in shape");
  const int width = gate.width, runs = width / kPanelRows, left = width % kPanelRows;
  const Tensor y = Empty(width, gate.per_output);
  RecordRows(y, 4 * width, [=, this, g = gate.data(), u = up.data(), out = y.data()](size_t row) {
    const size_t at = row * width, tail = at + width - left;
    cpu_->kernels.activate(gating, g + at, u + at, runs, out + at, kPanelRows);
    if (left == 0) return;
    float padded[3][kPanelRows] = {};
    std::copy_n(g + tail, left, padded[0]);
    std::copy_n(u + tail, left, padded[1]);
    cpu_->kernels.activate(gating, padded[0], padded[1], 1, padded[2], kPanelRows);
    std::copy_n(padded[2], left, out + tail);
  });
  return y;
}

Tensor Graph::Gate(const Tensor& x, const Tensor& logits) {
  Require(logits.width == 1 && logits.per_output == x.per_output, "a gate takes one logit a row");
  const size_t width = x.width;
  const Tensor y = Empty(x.width, x.per_output);
  RecordRows(x, x.width, [=, in = x.data(), by = logits.data(), out = y.data()](size_t row) {
    const float share = 1 / (1 + std::exp(-by[row]));
    for (size_t at = row * width; at < (row + 1) * width; ++at) out[at] = in[at] * share;
  });
  return y;
}

Tensor Graph::AddScaled(const Tensor& x, const Tensor& y, float scale) {
  Require(x.width == y.width && x.per_output == y.per_output, "cannot add tensors of two shapes");
  const int width = x.width;
  const Tensor sum = Empty(width, x.per_output);
  RecordRows(x, width, [=, this, a = x.data(), b = y.data(), out = sum.data()](size_t row) {
    cpu_->kernels.add_scaled(a + row * width, b + row * width, scale, width, out + row * width);
  });
  return sum;
}

Tensor Graph::SelectOutputs(const Tensor& x) {
  Require(!x.per_output, "the outputs are already selected");
  const size_t width = x.width;
  const Tensor y = Empty(x.width, true);
  RecordRows(y, x.width, [=, this, in = x.data(), out = y.data()](size_t row) {
    std::copy_n(in + step_.output_rows[row] * width, width, out + row * width);
  });
  return y;
}

Tensor Graph::RopeAngles(std::vector<float> frequencies, float magnitude, int lag) {
  const int pairs = static_cast<int>(frequencies.size());
  const Tensor angles = Empty(2 * pairs, false);
  RecordRows(angles, 64 * pairs, [=, this, out = angles.data()](size_t row) {
    for (int i = 0; i < pairs; ++i) {
      const float angle = static_cast<float>(step_.positions[row] - lag) * frequencies[i];
      out[2 * row * pairs + i] = std::cos(angle) * magnitude;
      out[(2 * row + 1) * pairs + i] = std::sin(angle) * magnitude;
    }
  });
  return angles;
}

Tensor Graph::Rope(const Tensor& x, const Tensor& angles, int head_dim, bool adjacent) {
  const int width = x.width, rotated = angles.width;
  Require(rotated <= head_dim && width % head_dim == 0 && rotated % 2 == 0 && !x.per_output &&
              !angles.per_output,
          "cannot rotate ", rotated, " values in heads of ", head_dim, " in rows of ", width);
  const Tensor y = Empty(width, false);
  RecordRows(x, width, [=, this, in = x.data(), by = angles.data(), out = y.data()](size_t row) {
    for (size_t at = row * width; at < (row + 1) * width; at += head_dim) {
      cpu_->kernels.rotate(in + at, by + row * rotated, rotated / 2, adjacent, out + at);
      std::copy(in + at + rotated, in + at + head_dim, out + at + rotated);
    }
  });
  return y;
}

Tensor Graph::GatedDelta(const Tensor& queries, const Tensor& keys, const Tensor& values,
                         const Tensor& decays, const Tensor& rates, const DeltaLayer& layer) {
  const int heads = layer.value_heads();
  Require(layer.states == step_.state_count, "the states belong to another graph");
  Require(queries.width == layer.key_heads * layer.key_dim && keys.width == queries.width &&
              values.width == heads * layer.value_dim &&
              decays.width == std::ssize(layer.decay_biases) && rates.width == heads &&
              !(queries.per_output || keys.per_output || values.per_output || decays.per_output ||
                rates.per_output),
          "the inputs do not fit the recurrent layer");
  const Tensor out = Empty(values.width, false);
  const DeltaCall call = {layer,         queries.data(), keys.data(), values.data(),
                          decays.data(), rates.data(),   out.data()};
  recorded_.push_back([=, this] { delta_.Run(*cpu_, step_, call); });
  return out;
}

std::pair<Tensor, Tensor> Graph::Route(const Tensor& logits, Router router,
                                       const std::optional<Tensor>& given) {
  Require(!given || (given->width == router.top_k && given->per_output == logits.per_output),
          "the given experts do not fit the router");
  Require(logits.width == router.experts, "the router has ", logits.width, " rows for ",
          router.experts, " experts");
  router.Check();
  Tensor ids = Empty(router.top_k, logits.per_output);
  ids.is_integer = true;
  const Tensor weights = Empty(router.top_k, logits.per_output);
  RecordRows(logits, 32 * router.experts,
             [router, in = logits.data(), chosen = reinterpret_cast<int32_t*>(ids.data()),
              out = weights.data(), fixed = given ? given->data() : nullptr](size_t row) {
               const float* own = in + row * router.experts;
               const size_t at = row * router.top_k;
               fixed ? router.Follow(own, fixed + at, chosen + at, out + at)
                     : router.Route(own, chosen + at, out + at);
             });
  return {ids, weights};
}

}  // namespace moesplit
