#include "runtime/experts.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <utility>

namespace moesplit {
namespace {

// Activations are quantised for the down projection this many panels at a time: one block of 256.
constexpr int kStripPanels = 8, kStripRows = kStripPanels * kPanelRows;

enum InputState : uint8_t { kRaw, kClaimed, kQuantized };

template <class T>
T At(std::span<const std::byte> bytes, size_t index) {
  T value;
  std::memcpy(&value, bytes.data() + index * sizeof(T), sizeof(T));
  return value;
}

template <class T>
void WriteSums(const double* sums, int tokens, int count, std::byte* out, size_t width) {
  for (int token = 0; token < tokens; ++token, sums += kPanelRows, out += width * sizeof(T)) {
    T row[kPanelRows];
    std::copy_n(sums, kPanelRows, row);
    std::memcpy(out, row, count * sizeof(T));
  }
}

void PadToPanels(std::vector<float>& bias, const Matrix& matrix) {
  if (bias.empty()) return;
  const size_t rows = matrix.rows(), padded_rows = matrix.panels() * kPanelRows;
  Require(bias.size() == rows * matrix.count(), "a bias does not fit its experts");
  std::vector<float> padded(padded_rows * matrix.count());
  for (int expert = 0; expert < matrix.count(); ++expert) {
    std::copy_n(&bias[expert * rows], rows, &padded[expert * padded_rows]);
  }
  bias.swap(padded);
}

}  // namespace

void Experts::AddLayer(int index, ExpertWeights weights) {
  const Matrix &gate = weights.gate, &up = weights.up, &down = weights.down;
  Require(up.count() == gate.count() && down.count() == gate.count() && up.rows() == gate.rows() &&
              up.columns() == gate.columns() && down.rows() == gate.columns() &&
              down.columns() == gate.rows(),
          "the gate, up and down tensors of layer ", index, " do not fit together");
  PadToPanels(weights.gate_bias, gate);
  PadToPanels(weights.up_bias, up);
  PadToPanels(weights.down_bias, down);
  std::lock_guard lock(cpu_->busy);
  layers_.insert_or_assign(index, std::move(weights));
}

const Experts::Layer& Experts::Check(const ExpertRequest& request) const {
  const auto found = layers_.find(request.layer);
  if (found == layers_.end()) {
    Require(!layers_.empty(), "no layer is loaded here");
    Refuse("layer ", request.layer, " is not loaded here (", layers_.begin()->first, "-",
           layers_.rbegin()->first, " are); check --layers");
  }
  const size_t row_bytes = found->second.gate.columns() * sizeof(float);
  Require(request.hidden.size() % row_bytes == 0, "hidden has ", request.hidden.size(),
          " bytes, which is not a whole number of tokens of ", row_bytes, " bytes");
  const size_t tokens = request.hidden.size() / row_bytes;
  Require(tokens >= 1 && tokens <= kMaxTokens, "an exchange takes 1 to ", kMaxTokens,
          " tokens, not ", tokens);
  Require(request.top_k >= 1 && request.top_k <= kMaxTopK, "top_k must be from 1 to ", kMaxTopK,
          ", not ", request.top_k);
  const size_t slot_bytes = tokens * request.top_k * 4;
  Require(request.ids.size() == slot_bytes && request.weights.size() == slot_bytes, tokens,
          " tokens with top_k ", request.top_k, " need ", slot_bytes,
          " bytes each of expert_ids and weights, not ", request.ids.size(), " and ",
          request.weights.size());
  return found->second;
}

void Experts::GroupByExpert(const ExpertRequest& request, int experts) {
  const int slots = static_cast<int>(request.ids.size() / 4);
  cursors_.assign(experts, 0);
  for (int slot = 0; slot < slots; ++slot) {
    const int32_t id = At<int32_t>(request.ids, slot);
    Require(id >= -1 && id < experts, "expert ", id, " does not exist (0-", experts - 1, " do)");
    if (id >= 0) ++cursors_[id];
  }
  shares_.clear();
  largest_share_ = 0;
  int pairs = 0;
  for (int expert = 0; expert < experts; ++expert) {
    const int count = std::exchange(cursors_[expert], pairs);
    if (count > 0) shares_.push_back({expert, pairs, count});
    largest_share_ = std::max(largest_share_, count);
    pairs += count;
  }
  tokens_.resize(pairs);
  weights_.resize(pairs);
  for (int slot = 0; slot < slots; ++slot) {
    const int32_t id = At<int32_t>(request.ids, slot);
    if (id < 0) continue;
    const int pair = cursors_[id]++;
    tokens_[pair] = slot / static_cast<int>(request.top_k);
    weights_[pair] = At<float>(request.weights, slot);
  }
  counting_.Fit(pairs);
}

// A token is quantised by the first thread that needs it, which saves the pool a join.
void Experts::QuantizeInputs(const Layer& layer, const std::byte* hidden,
                             std::span<const int32_t> tokens, int thread) {
  const int width = layer.gate.columns();
  const auto state = [&](int token) { return std::atomic_ref(input_states_.data()[token]); };
  // Threads start at different tokens, rather than all race for the same one.
  const size_t start = tokens.size() * thread / cpu_->pool.threads();
  for (size_t i = start; i < start + tokens.size(); ++i) {
    const size_t token = tokens[i < tokens.size() ? i : i - tokens.size()];
    uint8_t raw = kRaw;
    if (state(token) != kRaw || !state(token).compare_exchange_strong(raw, kClaimed)) continue;
    const auto quantize = [&](const Matrix& matrix, std::byte* inputs) {
      cpu_->kernels.quantize(matrix.form(), hidden + token * width * sizeof(float), width,
                             inputs + token * matrix.input_bytes());
    };
    quantize(layer.gate, gate_inputs_.data());
    if (layer.up.form() != layer.gate.form()) quantize(layer.up, up_inputs_.data());
    state(token).store(kQuantized, std::memory_order_release);
  }
  for (const int token : tokens) SpinUntil([&] { return state(token) == kQuantized; });
}

void Experts::AddBias(const std::vector<float>& bias, const Matrix& matrix, const Share& share,
                      int panel, float* products) const {
  if (bias.empty()) return;
  const size_t at = (static_cast<size_t>(share.expert) * matrix.panels() + panel) * kPanelRows;
  cpu_->kernels.add_bias(&bias[at], share.count, products);
}

// A task is a strip of one expert's rows, or one panel of it when strips are too few to go round.
void Experts::GateAndUp(const Layer& layer, const std::byte* hidden, int tokens) {
  const Matrix &gate = layer.gate, &up = layer.up, &down = layer.down;
  const int threads = cpu_->pool.threads(), shares = static_cast<int>(shares_.size());
  const int strips = CeilDiv(gate.panels(), kStripPanels);
  const bool whole_strips = shares * strips >= 16 * threads;
  const int task_panels = whole_strips ? kStripPanels : 1;
  const int tasks_per_share = CeilDiv(gate.panels(), task_panels);

  std::fill_n(input_states_.Fit(tokens), tokens, kRaw);
  std::fill_n(panels_done_.Fit(shares * strips), shares * strips, 0);
  const std::byte* gate_inputs = gate_inputs_.Fit(tokens * gate.input_bytes());
  const std::byte* up_inputs =
      up.form() == gate.form() ? gate_inputs : up_inputs_.Fit(tokens * up.input_bytes());
  down_inputs_.Fit(tokens_.size() * down.input_bytes());
  const size_t product_size = static_cast<size_t>(largest_share_) * kPanelRows;
  products_.Fit(2 * product_size * threads);
  // Whole strips pass through memory of the thread's own, which stays in its cache.
  activations_.Fit(kStripRows *
                   (whole_strips ? size_t{1} * largest_share_ * threads : tokens_.size() * strips));

  cpu_->pool.Run(shares * tasks_per_share, [&](int task, int thread) {
    const int index = task / tasks_per_share;
    const Share& share = shares_[index];
    const std::span<const int32_t> ids(tokens_.data() + share.first, share.count);
    const int first = task % tasks_per_share * task_panels;
    const int end = std::min(first + task_panels, gate.panels());
    const int strip = first / kStripPanels;
    float* gates = products_.data() + 2 * product_size * thread;
    float* ups = gates + product_size;
    float* activations =  // [share.count][kStripRows]
        activations_.data() + kStripRows * (whole_strips ? size_t{1} * largest_share_ * thread
                                                         : tokens_.size() * strip + share.first);

    QuantizeInputs(layer, hidden, ids, thread);
    for (int panel = first; panel < end; ++panel) {
      const std::byte* next = panel + 1 < gate.panels() ? gate.Panel(share.expert, panel + 1)
                              : index + 1 < shares      ? gate.Panel(shares_[index + 1].expert, 0)
                                                        : up.Panel(share.expert, panel);
      const std::byte* up_panel = up.Panel(share.expert, panel);
      gate.Multiply(gate.Panel(share.expert, panel), up_panel, gate_inputs, ids, gates, kPanelRows);
      up.Multiply(up_panel, next, up_inputs, ids, ups, kPanelRows);
      AddBias(layer.gate_bias, gate, share, panel, gates);
      AddBias(layer.up_bias, up, share, panel, ups);
      cpu_->kernels.activate(layer.activation, gates, ups, share.count,
                             activations + panel % kStripPanels * kPanelRows, kStripRows);
    }

    // Whoever completes a strip quantises it.
    const int rows = std::min(kStripRows, gate.rows() - strip * kStripRows);
    const int done = std::atomic_ref(panels_done_.data()[index * strips + strip]) += end - first;
    if (done < CeilDiv(rows, kPanelRows)) return;
    std::byte* out = down_inputs_.data() + share.first * down.input_bytes() +
                     down.form().Bytes(strip * kStripRows);
    for (int i = 0; i < share.count; ++i, activations += kStripRows, out += down.input_bytes()) {
      cpu_->kernels.quantize(down.form(), reinterpret_cast<std::byte*>(activations), rows, out);
    }
  });
}

// The part of a share whose tokens lie in [first, end). Its tokens are in order.
Experts::Share Experts::Within(const Share& share, int first, int end) const {
  const auto all = tokens_.begin() + share.first;
  const auto low = std::lower_bound(all, all + share.count, first);
  const auto high = std::lower_bound(low, all + share.count, end);
  return {share.expert, static_cast<int>(low - tokens_.begin()), static_cast<int>(high - low)};
}

// A task is some output columns of every expert. It finishes their sums itself, so the experts'
// separate outputs are never stored.
void Experts::DownAndSum(const Layer& layer, int tokens, bool wide, std::byte* out) {
  const Matrix& down = layer.down;
  const int threads = cpu_->pool.threads();
  // Neighbouring panels reuse an expert's inputs from the cache, as long as their sums fit it too.
  const int task_panels = std::clamp(std::min(down.panels() / (8 * threads), 1024 / tokens), 1, 4);
  const int band_tasks = CeilDiv(down.panels(), task_panels);
  // Each band of tokens reads the weights again, so there are several only to feed many threads.
  const int bands =
      std::clamp(CeilDiv(4 * threads, band_tasks), 1, CeilDiv(largest_share_ + 1, 12));
  const int band_tokens = CeilDiv(tokens, bands);
  const size_t product_size = static_cast<size_t>(largest_share_) * kPanelRows;
  const size_t panel_sums = static_cast<size_t>(tokens) * kPanelRows;
  sums_.Fit(panel_sums * task_panels * threads);

  cpu_->pool.Run(CeilDiv(tokens, band_tokens) * band_tasks, [&](int task, int thread) {
    const int first = task % band_tasks * task_panels;
    const int end = std::min(first + task_panels, down.panels());
    const size_t low = task / band_tasks * band_tokens;
    const int count = std::min<int>(band_tokens, tokens - low);
    float* products = products_.data() + 2 * product_size * thread;
    const auto sums = [&](int panel) {  // [token][32]
      return sums_.data() + panel_sums * (task_panels * thread + panel - first);
    };
    for (int panel = first; panel < end; ++panel) {
      std::fill_n(sums(panel) + low * kPanelRows, count * kPanelRows, 0.0);
    }

    for (size_t index = 0; index < shares_.size(); ++index) {
      const Share share = bands > 1 ? Within(shares_[index], low, low + count) : shares_[index];
      for (int panel = first; panel < end && share.count > 0; ++panel) {
        const std::byte* next = panel + 1 < end ? down.Panel(share.expert, panel + 1)
                                : index + 1 < shares_.size()
                                    ? down.Panel(shares_[index + 1].expert, first)
                                    : down.Panel(shares_[0].expert, end);
        down.Multiply(down.Panel(share.expert, panel), next, down_inputs_.data(),
                      counting_.From(share.first, share.count), products, kPanelRows);
        AddBias(layer.down_bias, down, share, panel, products);
        cpu_->kernels.add_weighted(products, &weights_[share.first], &tokens_[share.first],
                                   share.count, sums(panel));
      }
    }

    for (int panel = first; panel < end; ++panel) {
      const size_t at = low * down.rows() + panel * kPanelRows;
      const int columns = std::min(kPanelRows, down.rows() - panel * kPanelRows);
      const double* from = sums(panel) + low * kPanelRows;
      if (wide) {
        WriteSums<double>(from, count, columns, out + at * sizeof(double), down.rows());
      } else {
        WriteSums<float>(from, count, columns, out + at * sizeof(float), down.rows());
      }
    }
  });
}

int64_t Experts::Run(const ExpertRequest& request, bool wide, std::span<std::byte> out) {
  std::lock_guard lock(cpu_->busy);
  const auto start = std::chrono::steady_clock::now();
  const Layer& layer = Check(request);
  Require(out.size() == request.hidden.size() * (wide ? 2 : 1), "the output has the wrong size");
  const int tokens = static_cast<int>(request.ids.size() / 4 / request.top_k);
  GroupByExpert(request, layer.gate.count());
  GateAndUp(layer, request.hidden.data(), tokens);
  DownAndSum(layer, tokens, wide, out.data());
  return std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count();
}

}  // namespace moesplit
