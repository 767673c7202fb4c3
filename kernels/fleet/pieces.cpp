#include "fleet/pieces.h"

#include <algorithm>
#include <bitset>
#include <cmath>
#include <numeric>

namespace moesplit {
namespace {

class Cutter {
 public:
  Cutter(const RoutedTokens& routed, const PieceLimits& limits)
      : top_k_(routed.top_k), width_(routed.width), limits_(limits) {}

  void ByWidth(Work work, const std::vector<std::shared_ptr<Link>>& strips) {
    if (work.strip.count > 1) return AddAll(strips[work.strip.index], work);
    const int count = static_cast<int>(strips.size());
    work.whole = false;
    for (int index = 0; index < count; ++index) {
      work.strip = {index, count};
      AddAll(strips[index], work);
    }
  }

  // Where each node has every expert, this sends a token to one node only.
  void ByTokens(const Work& work, const Table& table) {
    const auto speed = [&](int node) { return table.weights[node] * table.links[node]->pace; };
    double total = 0, passed = 0;
    for (const int node : table.whole) total += speed(node);
    size_t first = 0;
    for (const int node : table.whole) {
      passed += speed(node);
      // Weights are the nodes' own word, and huge ones add up to infinity.
      const size_t end = std::lrint(work.rows.size() * (passed < total ? passed / total : 1));
      Add(table.links[node], work, first, end, /*racing=*/table.whole.size() > 1);
      first = end;
    }
  }

  void ByExperts(const Work& work, const Table& table) {
    const std::vector<int> owners = table.Owners(work.ids, limits_.gathers);
    std::vector<Work> shares(table.links.size());
    for (size_t slot = 0; slot < work.ids.size(); ++slot) {
      const int32_t id = work.ids[slot], row = work.rows[slot / top_k_];
      if (id < 0) continue;
      Work& share = shares[owners[id]];
      if (share.rows.empty() || share.rows.back() != row) {
        share.rows.push_back(row);
        share.ids.resize(share.ids.size() + top_k_, -1);
      }
      share.ids[share.ids.size() - top_k_ + slot % top_k_] = id;
    }
    const auto busy = std::ranges::count_if(shares, [](const Work& s) { return !s.rows.empty(); });
    for (size_t node = 0; node < shares.size(); ++node) {
      shares[node].whole = work.whole && busy == 1;
      AddAll(table.links[node], shares[node]);
    }
  }

  std::vector<Piece> pieces;

 private:
  void AddAll(const std::shared_ptr<Link>& link, const Work& work) {
    Add(link, work, 0, work.rows.size(), /*racing=*/false);
  }

  void Add(const std::shared_ptr<Link>& link, const Work& work, size_t first, size_t end,
           bool racing) {
    // Only f64 makes a sum of parts independent of who had which expert. Strips are fixed.
    const DType exact = work.whole || work.strip.count > 1 ? DType::kF32 : DType::kF64;
    const DType sum_dtype = link->compact ? DType::kBf16 : exact;
    const size_t most =
        std::clamp<size_t>(limits_.bytes / RowBytes(sum_dtype, width_), 1, Experts::kMaxTokens);
    for (; first < end; first += most) {
      const size_t stop = std::min(end, first + most);
      Work part = {{work.rows.begin() + first, work.rows.begin() + stop},
                   {work.ids.begin() + first * top_k_, work.ids.begin() + stop * top_k_},
                   work.whole,
                   work.strip};
      pieces.push_back({link, std::move(part), sum_dtype, racing});
    }
  }

  int top_k_, width_;
  const PieceLimits& limits_;
};

}  // namespace

Work AllOf(const RoutedTokens& routed) {
  Work work = {std::vector<int32_t>(routed.tokens),
               {routed.ids, routed.ids + static_cast<size_t>(routed.tokens) * routed.top_k},
               /*whole=*/true};
  std::iota(work.rows.begin(), work.rows.end(), 0);
  return work;
}

int64_t CostOf(const Work& work) {
  std::bitset<4096> used;  // in a layer with more experts, some count as one
  int64_t choices = 0;
  for (const int32_t id : work.ids) {
    if (id < 0) continue;
    used.set(id % used.size());
    ++choices;
  }
  return choices + kWeightsInTokens * used.count();
}

std::vector<Piece> CutIntoPieces(const Work& work, const RoutedTokens& routed, Routes& routes,
                                 const PieceLimits& limits) {
  Cutter cutter(routed, limits);
  if (!routes.strips.empty()) {
    cutter.ByWidth(work, routes.strips);
    return std::move(cutter.pieces);
  }
  const Table& table = routes.TableOf(routed.layer);
  const size_t replicas = table.whole.size();
  const bool has_enough = work.ids.size() >= replicas * limits.enough_tokens * table.experts();
  if (replicas == 1 || (replicas > 1 && work.whole && has_enough)) {
    cutter.ByTokens(work, table);
  } else {
    cutter.ByExperts(work, table);
  }
  return std::move(cutter.pieces);
}

}  // namespace moesplit
