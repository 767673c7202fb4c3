#include "runtime/projection.h"

#include <algorithm>

namespace moesplit {
namespace {

// One panel's products. `out` is the first token's row, and `spare` has room for [ids][32].
void MultiplyPanel(const Matrix& weights, int matrix, int panel, const std::byte* next,
                   const std::byte* inputs, std::span<const int32_t> ids, float* out,
                   size_t out_stride, float* spare) {
  const int left = weights.rows() - panel * kPanelRows;
  out += panel * kPanelRows;
  // A last panel that is not full would overwrite what comes after the row.
  const bool full = left >= kPanelRows;
  weights.Multiply(weights.Panel(matrix, panel), next, inputs, ids, full ? out : spare,
                   full ? out_stride : kPanelRows);
  for (size_t i = 0; !full && i < ids.size(); ++i) {
    std::copy_n(spare + i * kPanelRows, left, out + i * out_stride);
  }
}

}  // namespace

void Projection::Run(Cpu& cpu, const float* x, int tokens, const std::vector<Projected>& parts) {
  if (tokens == 0) return;
  counting_.Fit(tokens);

  // Parts with the same activation form share one quantised copy; unquantised ones need none.
  const int count = static_cast<int>(parts.size()), columns = parts[0].weights.columns();
  const auto* raw = reinterpret_cast<const std::byte*>(x);
  const std::byte* inputs[kMaxParts];
  int to_quantize[kMaxParts], copies = 0, ends[kMaxParts], panels = 0;
  for (int p = 0; p < count; ++p) {
    const Matrix& weights = parts[p].weights;
    ends[p] = panels += weights.panels();
    int twin = 0;
    while (parts[twin].weights.form() != weights.form()) ++twin;
    if (weights.form().block == 1) {
      inputs[p] = raw;
    } else if (twin < p) {
      inputs[p] = inputs[twin];
    } else {
      inputs[p] = inputs_[p].Fit(tokens * weights.input_bytes());
      to_quantize[copies++] = p;
    }
  }
  ForEachRow(cpu.pool, copies > 0 ? tokens : 0, columns, [&](size_t token) {
    for (const int p : std::span(to_quantize, copies)) {
      const Matrix& weights = parts[p].weights;
      cpu.kernels.quantize(weights.form(), raw + token * columns * sizeof(float), columns,
                           inputs_[p].data() + token * weights.input_bytes());
    }
  });

  // A task is one panel for one band of tokens. Bands keep a thread's inputs in its cache, and
  // give the pool enough tasks when there are few panels, as in a router.
  const int threads = cpu.pool.threads();
  const int fitting = std::max<int>(48, (384 << 10) / parts[0].weights.input_bytes());
  const int bands = std::max(CeilDiv(tokens, fitting), std::min(4 * threads / panels, tokens / 12));
  const int band_tokens = CeilDiv(tokens, bands);
  last_panels_.Fit(static_cast<size_t>(band_tokens) * kPanelRows * threads);
  const auto locate = [&](int panel) {
    const int p = static_cast<int>(std::upper_bound(ends, ends + count, panel) - ends);
    return std::pair(p, panel - (p > 0 ? ends[p - 1] : 0));
  };
  cpu.pool.Run(CeilDiv(tokens, band_tokens) * panels, [&](int task, int thread) {
    const auto [p, panel] = locate(task % panels);
    const auto [next_p, next_panel] = locate((task + 1) % panels);
    const int first = task / panels * band_tokens;
    const size_t width = parts[p].weights.rows();
    MultiplyPanel(parts[p].weights, 0, panel, parts[next_p].weights.Panel(0, next_panel), inputs[p],
                  counting_.From(first, std::min(band_tokens, tokens - first)),
                  parts[p].out + first * width, width,
                  last_panels_.data() + static_cast<size_t>(band_tokens) * kPanelRows * thread);
  });
}

// A task is one head for one band of tokens, which it quantises itself. A head's matrix is small,
// and stays in the cache from band to band.
void Projection::RunHeads(Cpu& cpu, const float* x, int tokens, const Projected& part) {
  constexpr int kBandTokens = 24;
  const Matrix& weights = part.weights;
  const size_t heads = weights.count(), band_bytes = kBandTokens * weights.input_bytes();
  const int bands = CeilDiv(tokens, kBandTokens), columns = weights.columns();
  counting_.Fit(kBandTokens);
  inputs_[0].Fit(band_bytes * cpu.pool.threads());
  last_panels_.Fit(kBandTokens * kPanelRows * cpu.pool.threads());
  cpu.pool.Run(weights.count() * bands, [&](int task, int thread) {
    const int head = task / bands, first = task % bands * kBandTokens;
    const int count = std::min(kBandTokens, tokens - first);
    std::byte* inputs = inputs_[0].data() + band_bytes * thread;
    for (int i = 0; i < count; ++i) {
      const float* values = x + ((first + i) * heads + head) * columns;
      cpu.kernels.quantize(weights.form(), reinterpret_cast<const std::byte*>(values), columns,
                           inputs + i * weights.input_bytes());
    }
    for (int panel = 0; panel < weights.panels(); ++panel) {
      MultiplyPanel(weights, head, panel, weights.Panel(head, panel + 1), inputs,
                    counting_.From(0, count), part.out + (first * heads + head) * weights.rows(),
                    heads * weights.rows(),
                    last_panels_.data() + kBandTokens * kPanelRows * thread);
    }
  });
}

}  // namespace moesplit
