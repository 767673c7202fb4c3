#include "runtime/projection.h"

#include <algorithm>
#include <numeric>

namespace moesplit {

void Projection::Run(Cpu& cpu, const float* x, int tokens, const std::vector<Projected>& parts) {
  if (tokens == 0) return;
  if (std::ssize(counting_) < tokens) {
    counting_.resize(tokens);
    std::iota(counting_.begin(), counting_.end(), 0);
  }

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
    const auto ids = std::span(counting_).subspan(first, std::min(band_tokens, tokens - first));
    const Matrix& weights = parts[p].weights;
    const size_t width = weights.rows(), left = width - panel * kPanelRows;
    float* out = parts[p].out + first * width + panel * kPanelRows;
    // A last panel that is not full would overwrite the start of the next token's row.
    float* spare = last_panels_.data() + static_cast<size_t>(band_tokens) * kPanelRows * thread;
    const bool full = left >= kPanelRows;
    weights.Multiply(weights.Panel(0, panel), parts[next_p].weights.Panel(0, next_panel), inputs[p],
                     ids, full ? out : spare, full ? width : kPanelRows);
    for (size_t i = 0; !full && i < ids.size(); ++i) {
      std::copy_n(spare + i * kPanelRows, left, out + i * width);
    }
  });
}

}  // namespace moesplit
