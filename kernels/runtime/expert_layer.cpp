#include "runtime/expert_layer.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <stdexcept>

namespace moesplit {
namespace {

constexpr Role kRoles[] = {kGate, kUp, kDown};

size_t Padded(int rows) { return static_cast<size_t>(CeilDiv(rows, kPanelRows)) * kPanelRows; }

void PadToPanels(std::vector<float>& bias, size_t experts, int rows) {
  if (bias.empty()) return;
  Require(bias.size() == experts * rows, "a bias does not fit its experts");
  std::vector<float> padded(experts * Padded(rows));
  for (size_t expert = 0; expert < experts; ++expert) {
    std::copy_n(&bias[expert * rows], rows, &padded[expert * Padded(rows)]);
  }
  bias.swap(padded);
}

}  // namespace

ExpertLayer::ExpertLayer(std::shared_ptr<Cpu> cpu, int experts, int hidden, int width,
                         std::array<StoredMatrix, 3> matrices, Activation activation)
    : cpu_(std::move(cpu)),
      hidden_(hidden),
      width_(width),
      matrices_(std::move(matrices)),
      activation_(activation) {
  Require(experts > 0 && experts <= 1 << 12, "a layer cannot have ", experts, " experts");
  places_.resize(experts);
  const Slice whole = {0, 0, width, nullptr};
  for (const Role role : kRoles) {
    StoredMatrix& matrix = matrices_[role];
    packings_.emplace_back(*cpu_, matrix.type, Columns(whole, role), matrix.grid);
    matrix.grid = {};
    spare_bytes_ = std::max({spare_bytes_, PanelBytes(whole, role), RowBytes(role) * kPanelRows});
  }
  spare_bytes_ = (spare_bytes_ + 63) / 64 * 64;
  for (const Role role : kRoles) PadToPanels(matrices_[role].bias, experts, Rows(whole, role));
}

// Strips are whole panels of gate and up, and whole blocks of down. Where those do not divide
// evenly, the wider strips go to other nodes from one expert to the next.
ExpertLayer::Slice ExpertLayer::Bounds(int expert, Strip strip) const {
  Require(expert >= 0 && expert < experts(), "expert ", expert, " does not exist");
  Require(strip.index >= 0 && strip.index < strip.count && strip.count <= Strip::kMaxCount,
          "there is no strip ", strip.index, " of ", strip.count);
  const int unit = std::max(kPanelRows, packings_[kDown].format().block_columns);
  const int units = CeilDiv(width_, unit), turn = (strip.index + expert) % strip.count;
  const auto edge = [&](int part) { return std::min(width_, part * units / strip.count * unit); };
  return {expert, edge(turn), edge(turn + 1) - edge(turn), nullptr};
}

ExpertLayer::Slice ExpertLayer::SliceOf(int expert, Strip strip) const {
  Slice slice = Bounds(expert, strip);
  if (strip == strip_) slice.resident = places_[expert];
  return slice;
}

size_t ExpertLayer::RowBytes(Role role) const {
  return packings_[role].format().FileBytes(role == kDown ? width_ : hidden_);
}

size_t ExpertLayer::PanelOffset(const Slice& slice, Role role, int panel) const {
  size_t offset = panel * PanelBytes(slice, role);
  if (role > kGate) offset += Panels(slice, kGate) * PanelBytes(slice, kGate);
  if (role > kUp) offset += Panels(slice, kUp) * PanelBytes(slice, kUp);
  return offset;
}

size_t ExpertLayer::Bytes(int expert, Strip strip) const {
  const Slice slice = Bounds(expert, strip);
  return PanelOffset(slice, kDown, Panels(slice, kDown));
}

const float* ExpertLayer::Bias(const Slice& slice, Role role, int panel) const {
  const std::vector<float>& bias = matrices_[role].bias;
  if (bias.empty() || (role == kDown && slice.first > 0)) return nullptr;
  return &bias[slice.expert * Padded(role == kDown ? hidden_ : width_) + slice.first +
               panel * kPanelRows];
}

void ExpertLayer::Announce(const Slice& slice) const {
  for (const Role role : kRoles) {
    const StoredMatrix& matrix = matrices_[role];
    const size_t skipped = role == kDown ? 0 : slice.first * RowBytes(role);
    matrix.file->Announce(matrix.offset + slice.expert * matrix.expert_stride + skipped,
                          Rows(slice, role) * RowBytes(role));
  }
}

bool ExpertLayer::ReadPanel(const Slice& slice, Role role, int panel, std::byte* spare,
                            std::byte* out) const {
  const StoredMatrix& matrix = matrices_[role];
  const size_t row_bytes = RowBytes(role);
  const int first = (role == kDown ? 0 : slice.first) + panel * kPanelRows;
  const int rows = std::min(kPanelRows, Rows(slice, role) - panel * kPanelRows);
  const int64_t offset = matrix.offset + slice.expert * matrix.expert_stride + first * row_bytes;
  std::memset(out, 0, PanelBytes(slice, role));
  if (!matrix.file->Read(offset, rows * row_bytes, spare)) return false;
  const size_t skipped = role == kDown ? packings_[role].format().FileBytes(slice.first) : 0;
  packings_[role].Repack(spare + skipped, row_bytes, rows, Columns(slice, role), out);
  return true;
}

void ExpertLayer::Reset(Strip strip) {
  Bounds(0, strip);
  {
    std::lock_guard lock(cpu_->busy);
    std::ranges::fill(places_, nullptr);
    strip_ = strip;
  }
  shelves_.clear();
}

ExpertLayer::Shelf& ExpertLayer::ShelfFor(size_t bytes) {
  Shelf& shelf = shelves_[bytes];
  if (!shelf.memory) shelf.memory = Reserve(bytes * experts());
  return shelf;
}

void ExpertLayer::Load(const std::vector<int>& experts) {
  std::map<size_t, std::vector<int>> by_size;
  for (const int expert : experts) {
    std::vector<int>& same = by_size[Bytes(expert, strip_)];
    if (!places_[expert] && std::ranges::count(same, expert) == 0) same.push_back(expert);
  }
  by_size.erase(0);
  Pool readers(cpu_->pool.threads(), {});  // the Cpu's own goes on serving
  std::vector<std::byte> spares(spare_bytes_ * readers.threads());
  for (const auto& entry : by_size) {
    const size_t bytes = entry.first;
    const std::vector<int>& fresh = entry.second;
    Shelf& shelf = ShelfFor(bytes);
    std::byte* const start = shelf.memory.get() + shelf.experts.size() * bytes;
    const auto use = [&](size_t count) {
      Trim(shelf.memory.get(), (shelf.experts.size() + count) * bytes, places_.size() * bytes);
    };
    use(fresh.size());
    for (const int expert : fresh) Announce(Bounds(expert, strip_));
    std::atomic<bool> whole = true;
    readers.Run(static_cast<int>(fresh.size()) * 3, [&](int task, int thread) {
      const Slice slice = Bounds(fresh[task / 3], strip_);
      const Role role = kRoles[task % 3];
      for (int panel = 0; panel < Panels(slice, role) && whole; ++panel) {
        std::byte* out = start + task / 3 * bytes + PanelOffset(slice, role, panel);
        if (!ReadPanel(slice, role, panel, &spares[spare_bytes_ * thread], out)) whole = false;
      }
    });
    if (!whole) {
      use(0);
      throw std::runtime_error("the model's file can no longer be read");
    }
    shelf.experts.insert(shelf.experts.end(), fresh.begin(), fresh.end());
    std::lock_guard lock(cpu_->busy);
    for (size_t i = 0; i < fresh.size(); ++i) places_[fresh[i]] = start + i * bytes;
  }
}

// The shelf's last expert takes the place.
void ExpertLayer::Evict(int expert) {
  const size_t bytes = Bytes(expert, strip_);
  std::byte* const place = places_[expert];
  if (place == nullptr) return;
  Shelf& shelf = ShelfFor(bytes);
  const int last = shelf.experts.back();
  {
    std::lock_guard lock(cpu_->busy);
    places_[expert] = nullptr;
  }
  if (last != expert) {
    std::memcpy(place, places_[last], bytes);
    std::lock_guard lock(cpu_->busy);
    places_[last] = place;
  }
  *std::ranges::find(shelf.experts, expert) = last;
  shelf.experts.pop_back();
  Trim(shelf.memory.get(), shelf.experts.size() * bytes, places_.size() * bytes);
}

}  // namespace moesplit
