// The graph's ops for rows that hold several residual streams side by side.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/check.h"
#include "runtime/graph.h"

namespace moesplit {
namespace {

void Softmax(const float* logits, float factor, int count, float* out) {
  const float top = *std::max_element(logits, logits + count);
  float sum = 0;
  for (int i = 0; i < count; ++i) sum += out[i] = std::exp((logits[i] - top) * factor);
  for (int i = 0; i < count; ++i) out[i] /= sum;
}

float SignedRoot(float x) {
  return x == 0 ? 0 : std::copysign(std::sqrt(std::max(std::abs(x), 1e-6f)), x);
}

// Divides each line of a square by its sum. Its lines lie `across` apart, and their values `along`.
void NormalizeLines(float* square, int size, int across, int along, float epsilon) {
  for (int line = 0; line < size; ++line, square += across) {
    float sum = epsilon;
    for (int i = 0; i < size; ++i) sum += square[i * along];
    for (int i = 0; i < size; ++i) square[i * along] /= sum;
  }
}

}  // namespace

Tensor Graph::Columns(const Tensor& x, int first, int count) {
  Require(first >= 0 && first + count <= x.width, "rows of ", x.width, " lack those columns");
  const Tensor y = Empty(count, x.per_output);
  RecordRows(y, count, [=, width = x.width, in = x.data(), out = y.data()](size_t row) {
    std::copy_n(in + row * width + first, count, out + row * count);
  });
  return y;
}

Tensor Graph::Join(const std::vector<Tensor>& parts) {
  std::vector<std::pair<const float*, int>> sources;
  int width = 0;
  for (const Tensor& part : parts) {
    Require(part.per_output == parts[0].per_output, "cannot join tensors of two lengths");
    sources.emplace_back(part.data(), part.width);
    width += part.width;
  }
  const Tensor y = Empty(width, width > 0 && parts[0].per_output);
  RecordRows(y, width, [=, out = y.data()](size_t row) {
    float* to = out + row * width;
    for (const auto& [in, count] : sources) to = std::copy_n(in + row * count, count, to);
  });
  return y;
}

Tensor Graph::Weigh(const Tensor& x, std::vector<float> weights) {
  const size_t width = x.width;
  Require(weights.size() == width, weights.size(), " weights do not fit rows of ", width);
  const Tensor y = Empty(x.width, x.per_output);
  RecordRows(x, x.width, [=, in = x.data(), out = y.data()](size_t row) {
    std::transform(weights.begin(), weights.end(), in + row * width, out + row * width,
                   std::multiplies());
  });
  return y;
}

Tensor Graph::Apply(Function function, const Tensor& x, float factor) {
  const int width = x.width;
  const Tensor y = Empty(width, x.per_output);
  RecordRows(x, 4 * width, [=, this, inputs = x.data(), results = y.data()](size_t row) {
    const float* in = inputs + row * width;
    float* out = results + row * width;
    if (function == Function::kSoftmax) return Softmax(in, factor, width, out);
    if (function == Function::kSignedRoot) {
      for (int i = 0; i < width; ++i) out[i] = SignedRoot(in[i] * factor);
      return;
    }
    cpu_->kernels.sigmoid(in, factor, width, out);
    for (int i = 0; function == Function::kSilu && i < width; ++i) out[i] *= in[i] * factor;
  });
  return y;
}

Tensor Graph::Dots(const Tensor& x, const std::optional<Tensor>& y, int size) {
  Require(size > 0 && x.width % size == 0 &&
              (!y || (y->width == x.width && y->per_output == x.per_output)),
          "cannot take products of runs of ", size);
  const size_t runs = x.width / size;
  const std::vector<float> ones(y ? 0 : size, 1);
  const Tensor dots = Empty(x.width / size, x.per_output);
  RecordRows(x, x.width,
             [=, this, a = x.data(), b = y ? y->data() : nullptr, out = dots.data()](size_t row) {
               for (size_t run = row * runs; run < (row + 1) * runs; ++run) {
                 out[run] =
                     cpu_->kernels.dot(a + run * size, b ? b + run * size : ones.data(), size);
               }
             });
  return dots;
}

Tensor Graph::Mix(const Tensor& x, const std::optional<Tensor>& weights, int streams) {
  Require(streams > 0 && x.width % streams == 0 &&
              (!weights || (weights->width % streams == 0 && weights->per_output == x.per_output)),
          "cannot mix rows of ", x.width, " as ", streams, " streams");
  const int size = x.width / streams, targets = weights ? weights->width / streams : 1;
  const Tensor y = Empty(targets * size, x.per_output);
  RecordRows(x, targets * x.width,
             [=, this, in = x.data(), by = weights ? weights->data() : nullptr,
              out = y.data()](size_t row) {
               for (int target = 0; target < targets; ++target) {
                 float* sum = out + (row * targets + target) * size;
                 for (size_t source = row * streams; source < (row + 1) * streams; ++source) {
                   const float weight = by ? by[source * targets + target] : 1.0f / streams;
                   if (source == row * streams) {
                     cpu_->kernels.scale(in + source * size, weight, size, sum);
                   } else {
                     cpu_->kernels.add_scaled(sum, in + source * size, weight, size, sum);
                   }
                 }
               }
             });
  return y;
}

std::vector<Tensor> Graph::Sinkhorn(const Tensor& logits, int streams, int iterations,
                                    float epsilon) {
  const int square = streams * streams, width = logits.width;
  Require(streams > 0 && width == 2 * streams + square, width, " logits do not fit ", streams,
          " streams");
  const std::vector<Tensor> parts = {Empty(streams, logits.per_output),
                                     Empty(streams, logits.per_output),
                                     Empty(square, logits.per_output)};
  RecordRows(logits, 8 * iterations * square + 1,
             [=, this, inputs = logits.data(), reads = parts[0].data(), writes = parts[1].data(),
              carries = parts[2].data()](size_t row) {
               const float* in = inputs + row * width;
               float *read = reads + row * streams, *write = writes + row * streams,
                     *carry = carries + row * square;
               cpu_->kernels.sigmoid(in, 1, streams, read);
               cpu_->kernels.sigmoid(in + streams, 1, streams, write);
               for (int i = 0; i < streams; ++i) {
                 read[i] += epsilon;
                 write[i] *= 2;
                 Softmax(in + (2 + i) * streams, 1, streams, carry + i * streams);
               }
               for (int i = 0; i < square; ++i) carry[i] += epsilon;
               for (int round = 0; round < iterations; ++round) {
                 if (round > 0) NormalizeLines(carry, streams, streams, 1, epsilon);
                 NormalizeLines(carry, streams, 1, streams, epsilon);
               }
             });
  return parts;
}

}  // namespace moesplit
