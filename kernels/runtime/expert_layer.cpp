#include "runtime/expert_layer.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <stdexcept>
#include <utility>

namespace moesplit {
namespace {

constexpr Role kRoles[] = {kGate, kUp, kDown};
constexpr char kUnreadable[] = "the model's file can no longer be read";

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
                         std::array<StoredMatrix, 3> matrices, Gating gating)
    : cpu_(std::move(cpu)),
      hidden_(hidden),
      width_(width),
      matrices_(std::move(matrices)),
      gating_(gating) {
  Require(experts > 0 && experts <= SharedRegion::kMaxExperts, "a layer cannot have ", experts,
          " experts");
  places_.resize(experts);
  const Slice whole = {0, 0, width, nullptr};
  for (const Role role : kRoles) {
    StoredMatrix& matrix = matrices_[role];
    packings_.emplace_back(*cpu_, matrix.type, Columns(whole, role), matrix.grid);
    matrix.grid = {};
    Require(matrix.scales.empty() || std::ssize(matrix.scales) == experts,
            "each expert needs one scale");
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

const File& ExpertLayer::FileOf(const Slice& slice, Role role) const {
  return slice.own_file ? *slice.own_file : *matrices_[role].file;
}

ExpertLayer::Files ExpertLayer::Open(std::span<Slice* const> slices, bool is_awaited) const {
  Files files;
  if (opener_) {
    std::vector<int> experts;
    for (const Slice* slice : slices) experts.push_back(slice->expert);
    files = opener_(experts, is_awaited);
    Require(files.size() == slices.size(), "each expert needs one file");
    for (size_t i = 0; i < slices.size(); ++i) slices[i]->own_file = files[i].get();
  } else {
    for (const Role role : kRoles)
      Require(matrices_[role].file != nullptr, "the layer has no file");
  }
  for (const Slice* slice : slices) Announce(*slice);
  return files;
}

void ExpertLayer::Announce(const Slice& slice) const {
  for (const Role role : kRoles) {
    if (Rows(slice, role) == 0) continue;
    const StoredMatrix& matrix = matrices_[role];
    const size_t skipped = role == kDown ? 0 : slice.first * RowBytes(role);
    FileOf(slice, role)
        .Announce(matrix.offset + slice.expert * matrix.expert_stride + skipped,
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
  if (!FileOf(slice, role).Read(offset, rows * row_bytes, spare)) return false;
  const size_t skipped = role == kDown ? packings_[role].format().FileBytes(slice.first) : 0;
  packings_[role].Repack(spare + skipped, row_bytes, rows, Columns(slice, role), out);
  return true;
}

bool ExpertLayer::ReadSlices(const std::vector<int>& experts, Strip strip, int threads,
                             std::byte* out, size_t stride) const {
  std::vector<Slice> slices;
  std::vector<Slice*> unopened;
  for (const int expert : experts) slices.push_back(Bounds(expert, strip));
  for (Slice& slice : slices) unopened.push_back(&slice);
  const Files files = Open(unopened, /*is_awaited=*/false);
  const int tasks = static_cast<int>(experts.size()) * 3;
  Pool readers(std::max(1, std::min(threads, tasks)), {});  // the Cpu's own goes on serving
  std::vector<std::byte> spares(spare_bytes_ * readers.threads());
  std::atomic<bool> whole = true;
  readers.Run(tasks, [&](int task, int thread) {
    const Slice& slice = slices[task / 3];
    const Role role = kRoles[task % 3];
    for (int panel = 0; panel < Panels(slice, role) && whole; ++panel) {
      std::byte* to = out + task / 3 * stride + PanelOffset(slice, role, panel);
      if (!ReadPanel(slice, role, panel, &spares[spare_bytes_ * thread], to)) whole = false;
    }
  });
  return whole;
}

void ExpertLayer::Read(const std::vector<int>& experts, int threads,
                       std::span<std::byte> out) const {
  const size_t bytes = Bytes(0, {});
  Require(out.size() == experts.size() * bytes, "the output has the wrong size");
  if (!ReadSlices(experts, {}, threads, out.data(), bytes)) throw std::runtime_error(kUnreadable);
}

void ExpertLayer::Reset(Strip strip) {
  Bounds(0, strip);
  {
    std::lock_guard lock(cpu_->busy);
    std::ranges::fill(places_, nullptr);
    strip_ = strip;
  }
  shelves_.clear();
  if (shared_) shared_->Clear();
}

ExpertLayer::Shelf& ExpertLayer::ShelfFor(size_t bytes) {
  Shelf& shelf = shelves_[bytes];
  if (!shelf.memory) {
    shelf.stride = shared_ ? SharedRegion::Stride(bytes) : bytes;
    const size_t most = shelf.stride * experts();
    shelf.memory = shared_ ? shared_->Take(most) : Reserve(most);
  }
  return shelf;
}

void ExpertLayer::Fit(const Shelf& shelf, size_t count) {
  const size_t used = count * shelf.stride, most = places_.size() * shelf.stride;
  if (!shared_) return Trim(shelf.memory.get(), used, most);
  FreeShared(shelf.memory.get() + used, most - used);
  if (count > shelf.experts.size()) CollapseShared(shelf.memory.get(), used);
}

void ExpertLayer::Place(int expert, std::byte* place) {
  if (shared_ && place) {
    const Slice slice = Bounds(expert, strip_);
    shared_->Publish(expert, place, slice.first, slice.width);
  } else if (shared_) {
    shared_->Withdraw(expert);
  }
  places_[expert] = place;
}

void ExpertLayer::Load(const std::vector<int>& experts) {
  std::map<size_t, std::vector<int>> by_size;
  for (const int expert : experts) {
    std::vector<int>& same = by_size[Bytes(expert, strip_)];
    if (!places_[expert] && std::ranges::count(same, expert) == 0) same.push_back(expert);
  }
  by_size.erase(0);
  for (const auto& [bytes, fresh] : by_size) {
    Shelf& shelf = ShelfFor(bytes);
    std::byte* const start = shelf.memory.get() + shelf.experts.size() * shelf.stride;
    Fit(shelf, shelf.experts.size() + fresh.size());
    if (!ReadSlices(fresh, strip_, cpu_->pool.threads(), start, shelf.stride)) {
      Fit(shelf, shelf.experts.size());
      throw std::runtime_error(kUnreadable);
    }
    shelf.experts.insert(shelf.experts.end(), fresh.begin(), fresh.end());
    std::lock_guard lock(cpu_->busy);
    for (size_t i = 0; i < fresh.size(); ++i) Place(fresh[i], start + i * shelf.stride);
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
    Place(expert, nullptr);
  }
  if (last != expert) {
    std::memcpy(place, places_[last], bytes);
    std::lock_guard lock(cpu_->busy);
    Place(last, place);
  }
  *std::ranges::find(shelf.experts, expert) = last;
  shelf.experts.pop_back();
  Fit(shelf, shelf.experts.size());
}

bool ExpertLayer::MatchesFile(int expert) const {
  const size_t bytes = Bytes(expert, strip_);
  if (places_[expert] == nullptr) return true;
  std::vector<std::byte> slice(bytes);
  if (!ReadSlices({expert}, strip_, 1, slice.data(), 0)) throw std::runtime_error(kUnreadable);
  return std::memcmp(slice.data(), places_[expert], slice.size()) == 0;
}

void ExpertLayer::Share(int file, int64_t offset) {
  if (shared_) return;
  shared_.emplace(file, offset, SharedBytes());
  for (const auto& [bytes, old] : std::exchange(shelves_, {})) {
    Shelf& shelf = ShelfFor(bytes);
    Fit(shelf, old.experts.size());
    shelf.experts = old.experts;
    const auto place = [&](size_t index) { return shelf.memory.get() + index * shelf.stride; };
    for (size_t i = 0; i < old.experts.size(); ++i) {
      std::memcpy(place(i), places_[old.experts[i]], bytes);
    }
    std::lock_guard lock(cpu_->busy);
    for (size_t i = 0; i < old.experts.size(); ++i) Place(old.experts[i], place(i));
  }
}

}  // namespace moesplit
