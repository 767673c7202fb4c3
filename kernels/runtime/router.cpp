#include "runtime/router.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "runtime/check.h"

namespace moesplit {
namespace {

constexpr float kNever = -std::numeric_limits<float>::infinity();

// The indices of the k largest values, by insertion: most values fail the first comparison.
void TopK(const float* values, int count, int k, int32_t* best) {
  for (int index = 0; index < count; ++index) {
    if (index >= k && !(values[index] > values[best[k - 1]])) continue;
    int place = std::min(index, k - 1);
    for (; place > 0 && values[index] > values[best[place - 1]]; --place) {
      best[place] = best[place - 1];
    }
    best[place] = index;
  }
}

void MaskLosingGroups(const Router& router, float* choices) {
  const int size = router.experts / router.groups;
  float ranks[Router::kMaxExperts];
  int32_t order[Router::kMaxExperts];
  for (int group = 0; group < router.groups; ++group) {
    const float* members = choices + group * size;
    const int counted = router.bias.empty() ? 1 : std::min(2, size);
    TopK(members, size, counted, order);
    ranks[group] = members[order[0]] + (counted == 2 ? members[order[1]] : 0);
  }
  TopK(ranks, router.groups, router.groups, order);
  for (int place = router.groups_used; place < router.groups; ++place) {
    std::fill_n(choices + order[place] * size, size, kNever);
  }
}

void Score(const Router& router, const float* logits, float* scores) {
  const int experts = router.experts;
  if (router.root_softplus) {
    for (int e = 0; e < experts; ++e) {
      scores[e] = std::sqrt(logits[e] > 20 ? logits[e] : std::log1p(std::exp(logits[e])));
    }
  } else if (router.sigmoid) {
    for (int e = 0; e < experts; ++e) scores[e] = 1 / (1 + std::exp(-logits[e]));
  } else {
    const float top = *std::max_element(logits, logits + experts);
    float sum = 0;
    for (int e = 0; e < experts; ++e) sum += scores[e] = std::exp(logits[e] - top);
    for (int e = 0; e < experts; ++e) scores[e] /= sum;
  }
}

void Weigh(const Router& router, const float* scores, const int32_t* ids, float* weights) {
  float sum = 1e-20f;
  for (int i = 0; i < router.top_k; ++i) sum += scores[ids[i]];
  for (int i = 0; i < router.top_k; ++i) {
    weights[i] = (router.renormalize ? scores[ids[i]] / sum : scores[ids[i]]) * router.scale;
    if (!router.expert_scales.empty()) weights[i] *= router.expert_scales[ids[i]];
  }
}

}  // namespace

void Router::Check() const {
  Require(experts >= 1 && experts <= kMaxExperts, "a router takes 1 to ", kMaxExperts,
          " experts, not ", experts);
  Require(bias.empty() || std::ssize(bias) == experts, "the router's bias has the wrong size");
  Require(expert_scales.empty() || std::ssize(expert_scales) == experts,
          "each expert needs one scale");
  Require(groups_used >= 1 && groups_used <= groups && experts % groups == 0, "cannot keep ",
          groups_used, " of ", groups, " groups of ", experts, " experts");
  Require(top_k >= 1 && top_k <= experts / groups * groups_used, "cannot choose ", top_k, " of ",
          experts / groups * groups_used, " experts");
}

void Router::Route(const float* logits, int32_t* ids, float* weights) const {
  float scores[kMaxExperts], choices[kMaxExperts];
  Score(*this, logits, scores);
  for (int e = 0; e < experts; ++e) choices[e] = bias.empty() ? scores[e] : scores[e] + bias[e];
  if (groups_used < groups) MaskLosingGroups(*this, choices);
  TopK(choices, experts, top_k, ids);
  Weigh(*this, scores, ids, weights);
}

void Router::Follow(const float* logits, const float* given, int32_t* ids, float* weights) const {
  float scores[kMaxExperts];
  Score(*this, logits, scores);
  for (int i = 0; i < top_k; ++i) {
    ids[i] = given[i] >= 0 && given[i] < experts ? static_cast<int32_t>(given[i]) : 0;
  }
  Weigh(*this, scores, ids, weights);
}

}  // namespace moesplit
