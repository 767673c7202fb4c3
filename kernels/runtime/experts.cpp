#include "runtime/experts.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "runtime/clock.h"

namespace moesplit {
namespace {

// Activations are quantised for the down projection this many panels at a time: one block of 256.
constexpr int kRunPanels = 8, kRunRows = kRunPanels * kPanelRows;

enum InputState : uint8_t { kRaw, kClaimed, kQuantized };

struct Counted {
  explicit Counted(std::atomic<int>& counter) : count(counter) { ++count; }
  ~Counted() { --count; }
  std::atomic<int>& count;
};

}  // namespace

Experts::Experts(std::shared_ptr<Cpu> cpu,
                 const std::map<int64_t, std::shared_ptr<ExpertLayer>>& layers)
    : cpu_(std::move(cpu)) {
  Require(!layers.empty(), "a node needs at least one layer");
  for (const auto& [index, layer] : layers) {
    layers_[index] = {layer, std::vector<std::atomic<int64_t>>(layer->experts())};
  }
}

std::vector<int64_t> Experts::TokenCounts(int64_t layer) const {
  const auto& tokens = layers_.at(layer).tokens;
  return {tokens.begin(), tokens.end()};
}

// Returns the number of tokens.
int Experts::Check(const ExpertRequest& request) const {
  const auto found = layers_.find(request.layer);
  if (found == layers_.end()) {
    throw LayerNotHere(Text("layer ", request.layer, " is not loaded here (",
                            layers_.begin()->first, "-", layers_.rbegin()->first, " are)"));
  }
  Require((request.dtype == DType::kF32 || request.dtype == DType::kInt8Blocks) &&
              request.sum_dtype != DType::kInt8Blocks,
          "those dtypes are not supported");
  const size_t row_bytes = RowBytes(request.dtype, found->second.layer->hidden());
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
  return static_cast<int>(tokens);
}

void Experts::GroupByExpert(const ExpertRequest& request, Entry& entry) {
  const int slots = static_cast<int>(request.ids.size() / 4), experts = layer_->experts();
  cursors_.assign(experts, 0);
  for (int slot = 0; slot < slots; ++slot) {
    const int32_t id = At<int32_t>(request.ids.data(), slot);
    Require(id >= -1 && id < experts, "expert ", id, " does not exist (0-", experts - 1, " do)");
    if (id >= 0) ++cursors_[id];
  }
  shares_.clear();
  largest_share_ = widest_slice_ = 0;
  int pairs = 0;
  for (int expert = 0; expert < experts; ++expert) {
    const int count = std::exchange(cursors_[expert], pairs);
    if (count == 0) continue;
    if (const auto slice = layer_->SliceOf(expert, request.strip); slice.width > 0) {
      shares_.push_back({slice, pairs, count});
      largest_share_ = std::max(largest_share_, count);
      widest_slice_ = std::max(widest_slice_, slice.width);
      entry.tokens[expert].fetch_add(count, std::memory_order_relaxed);
    }
    pairs += count;
  }
  tokens_.resize(pairs);
  weights_.resize(pairs);
  for (int slot = 0; slot < slots; ++slot) {
    const int32_t id = At<int32_t>(request.ids.data(), slot);
    if (id < 0) continue;
    const int pair = cursors_[id]++;
    tokens_[pair] = slot / static_cast<int>(request.top_k);
    weights_[pair] = At<float>(request.weights.data(), slot);
  }
  counting_.Fit(pairs);
}

ExpertLayer::Files Experts::OpenAbsent() {
  std::vector<ExpertLayer::Slice*> absent;
  for (Share& share : shares_) {
    if (share.slice.resident == nullptr) absent.push_back(&share.slice);
  }
  if (absent.empty()) return {};
  counters_.experts_from_file += std::ssize(absent);
  return layer_->Open(absent, /*is_awaited=*/true);
}

// A token is quantised by the first thread that needs it, which saves the pool a join.
void Experts::QuantizeInputs(const ExpertRequest& request, std::span<const int32_t> tokens,
                             int thread) {
  const int width = layer_->hidden();
  const size_t row_bytes = RowBytes(request.dtype, width);
  const auto state = [&](int token) { return std::atomic_ref(input_states_.data()[token]); };
  // Threads start at different tokens, rather than all race for the same one.
  const size_t start = tokens.size() * thread / cpu_->pool.threads();
  for (size_t i = start; i < start + tokens.size(); ++i) {
    const size_t token = tokens[i < tokens.size() ? i : i - tokens.size()];
    uint8_t raw = kRaw;
    if (state(token) != kRaw || !state(token).compare_exchange_strong(raw, kClaimed)) continue;
    const std::byte* row = &request.hidden[token * row_bytes];
    if (request.dtype == DType::kInt8Blocks) {
      float* floats = unpacked_.data() + static_cast<size_t>(width) * thread;
      UnpackBlocks(row, width, floats);
      row = reinterpret_cast<const std::byte*>(floats);
    }
    const auto quantize = [&](const Packing& packing, std::byte* inputs) {
      cpu_->kernels.quantize(packing.form(), row, width, inputs + token * packing.input_bytes());
    };
    quantize(layer_->packing(kGate), gate_inputs_.data());
    if (inputs_[kUp] != inputs_[kGate]) quantize(layer_->packing(kUp), up_inputs_.data());
    state(token).store(kQuantized, std::memory_order_release);
  }
  for (const int token : tokens) SpinUntil([&] { return state(token) == kQuantized; });
}

// Where a panel lies in memory, or null.
const std::byte* Experts::Resident(const Share& share, Role role, int panel) const {
  const ExpertLayer::Slice& slice = share.slice;
  return slice.resident ? slice.resident + layer_->PanelOffset(slice, role, panel) : nullptr;
}

// A panel that is not resident is repacked for this one use, so its bits are the same.
void Experts::Multiply(const Share& share, Role role, int panel, const std::byte* next, int thread,
                       float* products) {
  const std::byte* weights = Resident(share, role, panel);
  if (weights == nullptr) {
    std::byte* spare = spares_.data() + 2 * layer_->spare_bytes() * thread;
    std::byte* repacked = spare + layer_->spare_bytes();
    if (!layer_->ReadPanel(share.slice, role, panel, spare, repacked)) unreadable_ = true;
    weights = repacked;
  }
  const auto ids = role == kDown ? counting_.From(share.first, share.count)
                                 : std::span<const int32_t>(&tokens_[share.first], share.count);
  layer_->packing(role).Multiply(weights, next ? next : weights, layer_->Columns(share.slice, role),
                                 inputs_[role], ids, products, kPanelRows);
  if (const float scale = layer_->Scale(share.slice, role); scale != 1) {
    cpu_->kernels.scale(products, scale, share.count * kPanelRows, products);
  }
  if (const float* bias = layer_->Bias(share.slice, role, panel)) {
    cpu_->kernels.add_bias(bias, share.count, products);
  }
}

// A task is a run of one expert's rows, or one panel of it when runs are too few to go round.
void Experts::GateAndUp(const ExpertRequest& request, int tokens) {
  const Packing &gate = layer_->packing(kGate), &up = layer_->packing(kUp);
  const Packing& down = layer_->packing(kDown);
  const int threads = cpu_->pool.threads(), shares = static_cast<int>(shares_.size());
  const int runs = CeilDiv(widest_slice_, kRunRows);
  const bool whole_runs = shares * runs >= 16 * threads;
  const Role lead = layer_->has_gate() ? kGate : kUp;
  const int task_panels = whole_runs ? kRunPanels : 1;
  const int tasks_per_share = CeilDiv(widest_slice_, task_panels * kPanelRows);

  std::fill_n(input_states_.Fit(tokens), tokens, kRaw);
  std::fill_n(panels_done_.Fit(shares * runs), shares * runs, Progress{});
  inputs_[kGate] = gate_inputs_.Fit(tokens * gate.input_bytes());
  inputs_[kUp] =
      up.form() == gate.form() ? inputs_[kGate] : up_inputs_.Fit(tokens * up.input_bytes());
  inputs_[kDown] = down_inputs_.Fit(tokens_.size() * down.input_bytes());
  spares_.Fit(2 * layer_->spare_bytes() * threads);
  unpacked_.Fit(static_cast<size_t>(layer_->hidden()) * threads);
  const size_t product_size = static_cast<size_t>(largest_share_) * kPanelRows;
  products_.Fit(2 * product_size * threads);
  // Whole runs pass through memory of the thread's own, which stays in its cache.
  activations_.Fit(kRunRows *
                   (whole_runs ? size_t{1} * largest_share_ * threads : tokens_.size() * runs));

  // Every thread would wait for a lone token, all on one cache line.
  if (tokens == 1) QuantizeInputs(request, tokens_, 0);
  cpu_->pool.Run(shares * tasks_per_share, [&](int task, int thread) {
    const int index = task / tasks_per_share;
    const Share& share = shares_[index];
    const int panels = layer_->Panels(share.slice, kUp);
    const int first = task % tasks_per_share * task_panels;
    const int end = std::min(first + task_panels, panels), run = first / kRunPanels;
    if (first >= end) return;  // a narrower slice than others
    float* gates = products_.data() + 2 * product_size * thread;
    float* ups = gates + product_size;
    float* activations =  // [share.count][kRunRows]
        activations_.data() + kRunRows * (whole_runs ? size_t{1} * largest_share_ * thread
                                                     : tokens_.size() * run + share.first);

    QuantizeInputs(request, {&tokens_[share.first], static_cast<size_t>(share.count)}, thread);
    for (int panel = first; panel < end; ++panel) {
      const std::byte* next = panel + 1 < panels   ? Resident(share, lead, panel + 1)
                              : index + 1 < shares ? Resident(shares_[index + 1], lead, 0)
                                                   : nullptr;
      if (lead == kGate) Multiply(share, kGate, panel, Resident(share, kUp, panel), thread, gates);
      Multiply(share, kUp, panel, next, thread, ups);
      cpu_->kernels.activate(layer_->gating(), lead == kGate ? gates : ups, ups, share.count,
                             activations + panel % kRunPanels * kPanelRows, kRunRows);
    }

    // Whoever completes a run quantises it.
    const int rows = std::min(kRunRows, share.slice.width - run * kRunRows);
    const int done = std::atomic_ref(panels_done_.data()[index * runs + run].panels) += end - first;
    if (done < CeilDiv(rows, kPanelRows)) return;
    std::byte* out =
        down_inputs_.data() + share.first * down.input_bytes() + down.form().Bytes(run * kRunRows);
    for (int i = 0; i < share.count; ++i, activations += kRunRows, out += down.input_bytes()) {
      cpu_->kernels.quantize(down.form(), reinterpret_cast<std::byte*>(activations), rows, out);
    }
  });
}

// The part of a share whose tokens lie in [first, end). Its tokens are in order.
Experts::Share Experts::Within(const Share& share, int first, int end) const {
  const auto all = tokens_.begin() + share.first;
  const auto low = std::lower_bound(all, all + share.count, first);
  const auto high = std::lower_bound(low, all + share.count, end);
  return {share.slice, static_cast<int>(low - tokens_.begin()), static_cast<int>(high - low)};
}

// A task is some output columns of every expert. It finishes their sums itself, so the experts'
// separate outputs are never stored.
void Experts::DownAndSum(int tokens, DType type, std::byte* out) {
  const int threads = cpu_->pool.threads(), hidden = layer_->hidden();
  const int panels = CeilDiv(hidden, kPanelRows);
  // Neighbouring panels reuse an expert's inputs from the cache, as long as their sums fit it too.
  const int task_panels = std::clamp(std::min(panels / (8 * threads), 1024 / tokens), 1, 4);
  const int band_tasks = CeilDiv(panels, task_panels);
  // Each band of tokens reads the weights again, so there are several only to feed many threads.
  const int bands =
      std::clamp(CeilDiv(4 * threads, band_tasks), 1, CeilDiv(largest_share_ + 1, 12));
  const int band_tokens = CeilDiv(tokens, bands);
  const size_t product_size = static_cast<size_t>(largest_share_) * kPanelRows;
  const size_t panel_sums = static_cast<size_t>(tokens) * kPanelRows;  // indexed by token
  const size_t value_bytes = RowBytes(type, 1);
  sums_.Fit(panel_sums * task_panels * threads);

  cpu_->pool.Run(CeilDiv(tokens, band_tokens) * band_tasks, [&](int task, int thread) {
    const int first = task % band_tasks * task_panels;
    const int end = std::min(first + task_panels, panels);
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
        const std::byte* next = panel + 1 < end ? Resident(share, kDown, panel + 1)
                                : index + 1 < shares_.size()
                                    ? Resident(shares_[index + 1], kDown, first)
                                    : Resident(shares_[0], kDown, end);
        Multiply(share, kDown, panel, next, thread, products);
        cpu_->kernels.add_weighted(products, &weights_[share.first], &tokens_[share.first],
                                   share.count, sums(panel));
      }
    }

    for (size_t token = low; token < low + count; ++token) {
      for (int panel = first; panel < end; ++panel) {
        WriteSums(sums(panel) + token * kPanelRows,
                  std::min(kPanelRows, hidden - panel * kPanelRows), type,
                  out + (token * hidden + panel * kPanelRows) * value_bytes);
      }
    }
  });
}

size_t Experts::SumBytes(const ExpertRequest& request) const {
  const int tokens = Check(request);
  return tokens * RowBytes(request.sum_dtype, layers_.at(request.layer).layer->hidden());
}

int64_t Experts::Run(const ExpertRequest& request, std::span<std::byte> out) {
  const int tokens = Check(request);
  Entry& entry = layers_.at(request.layer);
  Require(out.size() == SumBytes(request), "the output has the wrong size");
  const Counted counted(counters_.running);
  std::lock_guard lock(cpu_->busy);
  const int64_t started_ns = NowNs();
  layer_ = entry.layer.get();
  unreadable_ = false;
  GroupByExpert(request, entry);
  const ExpertLayer::Files files = OpenAbsent();
  GateAndUp(request, tokens);
  DownAndSum(tokens, request.sum_dtype, out.data());
  const int64_t taken = NowNs() - started_ns;
  ++counters_.exchanges;
  counters_.busy_ns += taken;
  if (unreadable_) throw Unreadable("the model's file can no longer be read");
  return taken;
}

}  // namespace moesplit
