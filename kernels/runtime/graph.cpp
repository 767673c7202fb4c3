#include "runtime/graph.h"

#include <algorithm>
#include <cmath>

#include "runtime/check.h"
#include "runtime/platform.h"

namespace moesplit {

// Recorded ops hold bare pointers, never a Tensor, which would keep its buffer from being reused.

Graph::Graph(std::shared_ptr<Cpu> cpu, int max_tokens, int max_outputs, int page_count)
    : cpu_(std::move(cpu)), step_{max_tokens, max_outputs, page_count} {
  Require(max_tokens > 0 && max_outputs > 0 && page_count > 0, "a graph's limits must be positive");
}

void Graph::Segment::Run() const {
  std::lock_guard lock(graph_->cpu_->busy);
  for (const auto& op : ops_) op();
}

Graph::Segment Graph::Cut() {
  Segment segment;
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

template <class Body>
void Graph::RecordRows(const Tensor& like, int cost_per_row, Body body) {
  recorded_.push_back([=, this, per_output = like.per_output] {
    ForEachRow(cpu_->pool, Rows(per_output), cost_per_row, body);
  });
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

Tensor Graph::RopeAngles(std::vector<float> frequencies) {
  const int pairs = static_cast<int>(frequencies.size());
  const Tensor angles = Empty(2 * pairs, false);
  RecordRows(angles, 64 * pairs, [=, this, out = angles.data()](size_t row) {
    for (int i = 0; i < pairs; ++i) {
      const float angle = static_cast<float>(step_.positions[row]) * frequencies[i];
      out[2 * row * pairs + i] = std::cos(angle);
      out[(2 * row + 1) * pairs + i] = std::sin(angle);
    }
  });
  return angles;
}

Tensor Graph::Rope(const Tensor& x, const Tensor& angles, bool adjacent) {
  const int width = x.width, head_dim = angles.width;
  Require(width % head_dim == 0 && head_dim % 2 == 0 && !x.per_output && !angles.per_output,
          "cannot rotate rows of ", width, " in heads of ", head_dim);
  const Tensor y = Empty(width, false);
  RecordRows(x, width, [=, this, in = x.data(), by = angles.data(), out = y.data()](size_t row) {
    for (size_t at = row * width; at < (row + 1) * width; at += head_dim) {
      cpu_->kernels.rotate(in + at, by + row * head_dim, head_dim / 2, adjacent, out + at);
    }
  });
  return y;
}

Tensor Graph::Attend(const Tensor& queries, const Tensor& keys, const Tensor& values,
                     const KvCache& cache, float scale, int window) {
  const int kv_width = cache.kv_heads() * cache.head_dim();
  Require(keys.width == kv_width && values.width == kv_width && queries.width % kv_width == 0 &&
              cache.pages() == step_.page_count &&
              !(queries.per_output || keys.per_output || values.per_output),
          "the queries, keys and values do not fit the cache");
  Require(queries.width / kv_width <= Attention::kMaxGroup, "at most ", Attention::kMaxGroup,
          " query heads can share a KV head");
  Require(scale > 0 && window >= 0, "the attention scale and window must be positive");
  const Tensor out = Empty(queries.width, false);
  const AttentionCall call = {cache,          queries.width / cache.head_dim(),
                              scale,          window,
                              queries.data(), keys.data(),
                              values.data(),  out.data()};
  recorded_.push_back([=, this] { attention_.Run(*cpu_, step_, call); });
  return out;
}

std::pair<Tensor, Tensor> Graph::Route(const Tensor& logits, Router router) {
  Require(logits.width == router.experts, "the router has ", logits.width, " rows for ",
          router.experts, " experts");
  router.Check();
  const Tensor ids = Empty(router.top_k, logits.per_output);
  const Tensor weights = Empty(router.top_k, logits.per_output);
  RecordRows(logits, 32 * router.experts,
             [router, in = logits.data(), chosen = reinterpret_cast<int32_t*>(ids.data()),
              out = weights.data()](size_t row) {
               router.Route(in + row * router.experts, chosen + row * router.top_k,
                            out + row * router.top_k);
             });
  return {ids, weights};
}

}  // namespace moesplit
