#include "runtime/logits.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "runtime/check.h"

namespace moesplit {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLowest = std::numeric_limits<float>::lowest();
constexpr float kGreedyBelow = 1e-20f;  // dividing by a smaller temperature would overflow
constexpr int kSortable = 192;          // sorting this many costs about as much as one more pass
constexpr int kDrawRun = 16 * kLogitRun;

}  // namespace

void Logits::Load(std::span<const float> row) {
  Require(!row.empty() && row.size() < 1 << 24, "a vocabulary cannot have ", row.size(), " tokens");
  tokens_ = static_cast<int>(row.size());
  values_ = {memory_.Fit(2 * size()), static_cast<size_t>(size())};
  weights_ = {values_.data() + size(), values_.size()};
  std::fill(std::ranges::copy(row, values_.begin()).out, values_.end(), -kInfinity);
  if (std::ssize(ids_) <= size()) ids_.resize(size() + 1);
}

void Logits::Adjust(std::span<const int32_t> ids, std::span<const float> divisors,
                    std::span<const float> shifts) {
  Require(ids.size() == divisors.size() && ids.size() == shifts.size(), "the lists differ in size");
  for (size_t i = 0; i < ids.size(); ++i) {
    Require(ids[i] >= 0 && ids[i] < tokens_, "token ", ids[i], " does not exist");
    float& value = values_[ids[i]];
    // Without a branch, since the signs follow no pattern.
    const float both[] = {value / divisors[i], value * divisors[i]};
    value = both[std::signbit(value)] + shifts[i];
  }
}

void Logits::Restrict(std::span<const std::byte> allowed) {
  allowed_.assign(size() / 32, 0);
  std::memcpy(allowed_.data(), allowed.data(), std::min<size_t>(allowed.size(), size() / 8));
  kernels_.forbid(allowed_.data(), size(), values_.data());
}

float Logits::Top() const {
  const float top = kernels_.largest(values_.data(), size());
  Require(std::isfinite(top), "the model's output is not a number");
  return top;
}

std::span<int32_t> Logits::Ranked(float floor, float ceiling) {
  const std::span ids(ids_.data(),
                      kernels_.find_between(values_.data(), size(), floor, ceiling, ids_.data()));
  const auto likelier = [&](int a, int b) {
    return values_[a] > values_[b] || (values_[a] == values_[b] && a < b);
  };
  if (!std::ranges::is_sorted(ids, likelier)) std::ranges::sort(ids, likelier);
  return ids;
}

Tally Logits::TallyFrom(float floor, int first, int count, bool weighed) const {
  Tally tally;
  kernels_.tally(&values_[first], weighed ? &weights_[first] : nullptr, count, &floor, &tally);
  return tally;
}

// Narrows until few tokens lie between a floor that reaches the goal and a ceiling that does not.
// The first steps grow from the top, since most cuts are near it.
float Logits::Cut(float floor, int above, float top, double goal, bool by_weight) {
  const auto measure = [&](Tally tally) { return by_weight ? double{tally.weight} : tally.count; };
  Tally high = {0, 0}, tallies[3];
  float ceiling = std::nextafter(top, kInfinity);
  for (float reach = 4; above - high.count > kSortable; reach *= 4) {
    const float step = std::min(reach, ceiling / 4 - floor / 4), range = ceiling - floor;
    const float probes[] = {ceiling - step, ceiling - 2 * step, ceiling - 3 * step};
    kernels_.tally_three(values_.data(), by_weight ? weights_.data() : nullptr, size(), probes,
                         tallies);
    for (int i = 0; i < 3 && probes[i] > floor; ++i) {
      if (measure(tallies[i]) >= goal && tallies[i].count > 0) {
        floor = probes[i], above = tallies[i].count;
      } else {
        ceiling = probes[i], high = tallies[i];
      }
    }
    if (step < reach && !(ceiling - floor < range)) break;  // what is left are ties
  }
  double reached = measure(high);
  bool enough = false;
  for (const int id : Ranked(floor, ceiling)) {
    if (!enough) {
      floor = values_[id];
      enough = (reached += by_weight ? weights_[id] : 1) >= goal;
    } else if (values_[id] == floor) {
      values_[id] = -kInfinity;
    }
  }
  return floor;
}

float Logits::CutToCount(float top, int64_t count) {
  const int finite = TallyFrom(kLowest, 0, size(), false).count;
  return finite <= count ? kLowest : Cut(kLowest, finite, top, count, false);
}

// Finds a run and then a token in it, because one running sum of a whole vocabulary is slow.
int Logits::Locate(float floor, double uniform) {
  totals_.assign(1, 0);
  for (int first = 0; first < size(); first += kDrawRun) {
    const int count = std::min(kDrawRun, size() - first);
    totals_.push_back(totals_.back() + TallyFrom(floor, first, count, true).weight);
  }
  const double target = std::clamp(uniform, 0.0, 1 - 1e-12) * totals_.back();
  const int run = static_cast<int>(std::ranges::upper_bound(totals_, target) - totals_.begin()) - 1;
  double reached = totals_[run];
  int chosen = -1;
  for (int id = run * kDrawRun; id < std::min(size(), (run + 1) * kDrawRun); ++id) {
    if (values_[id] < floor || weights_[id] == 0) continue;
    chosen = id;
    if ((reached += weights_[id]) > target) break;
  }
  return chosen;
}

int Logits::Draw(const Truncation& truncation, double uniform, double spare) {
  const float top = Top();
  if (!(truncation.temperature >= kGreedyBelow)) return Ranked(top, kInfinity)[0];
  if (truncation.top_k <= 0) return DrawFrom(kLowest, top, truncation, uniform, spare);
  const float floor = CutToCount(top, truncation.top_k);
  if (truncation.top_k > kSortable) return DrawFrom(floor, top, truncation, uniform, spare);

  // A few tokens become a row of their own, which spares the remaining passes.
  int32_t ids[kSortable + 1];
  float kept[kSortable];
  const int count = kernels_.find_between(values_.data(), size(), floor, kInfinity, ids);
  for (int i = 0; i < count; ++i) kept[i] = values_[ids[i]];
  Load(std::span(kept, count));
  return ids[DrawFrom(floor, top, truncation, uniform, spare)];
}

int Logits::DrawFrom(float floor, float top, const Truncation& truncation, double uniform,
                     double spare) {
  kernels_.weigh(values_.data(), size(), top, 1 / truncation.temperature, weights_.data());
  const float min_p = std::min(truncation.min_p, 1.0f);
  const float least = min_p > 0 ? top + truncation.temperature * std::log(min_p) : kLowest;
  const int id = Locate(std::max(floor, least), uniform);
  if (truncation.top_p >= 1) return id;

  // Most draws fall within top-p, which one pass shows. Only the others need its edge.
  const Tally all = TallyFrom(floor, 0, size(), true);
  const double goal = double{truncation.top_p} * all.weight;
  if (TallyFrom(values_[id], 0, size(), true).weight - weights_[id] < goal) return id;
  floor = Cut(floor, all.count, top, goal, true);
  return values_[id] >= floor ? id : Locate(std::max(floor, least), spare);
}

double Logits::LogTotal() {
  const float top = Top();
  kernels_.weigh(values_.data(), size(), top, 1, weights_.data());
  return top + std::log(double{TallyFrom(kLowest, 0, size(), true).weight});
}

std::vector<int32_t> Logits::Likeliest(int count) {
  if (count <= 0) return {};
  const auto ids = Ranked(CutToCount(Top(), count), kInfinity);
  return {ids.begin(), ids.end()};
}

}  // namespace moesplit
