// Chooses a token's experts.
#pragma once

#include <cstdint>
#include <vector>

namespace moesplit {

struct Router {
  static constexpr int kMaxExperts = 1024;

  void Check() const;
  // Writes top_k ids, best first, and their weights. Ties go to the lower id. The ids are valid and
  // distinct whatever the logits hold.
  void Route(const float* logits, int32_t* ids, float* weights) const;
  // The weights of experts that are given, as floats. Those need not be distinct.
  void Follow(const float* logits, const float* given, int32_t* ids, float* weights) const;

  int experts, top_k;
  bool sigmoid;             // else softmax
  std::vector<float> bias;  // empty, or added to the scores for the choice alone
  int groups, groups_used;
  bool renormalize;
  float scale;
  std::vector<float> expert_scales = {};  // empty, or a last factor on each one's weight
  bool root_softplus = false;             // scores are the root of softplus instead
};

}  // namespace moesplit
