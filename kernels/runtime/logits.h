// A working copy of one row of logits, and the searches that sampling needs in it.
#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "kernels.h"
#include "runtime/check.h"
#include "runtime/memory.h"

namespace moesplit {

struct Truncation {
  float temperature;  // 0 takes the likeliest token
  int64_t top_k;      // 0 keeps all
  float top_p, min_p;
};

// Nothing here sorts a vocabulary. Among equal logits, the lower id counts as likelier.
class Logits {
 public:
  explicit Logits(const Kernels& kernels) : kernels_(kernels) {}

  void Load(std::span<const float> row);

  // Each id's logit is divided by its divisor, or multiplied if it is negative, and then shifted.
  void Adjust(std::span<const int32_t> ids, std::span<const float> divisors,
              std::span<const float> shifts);
  // `allowed` has a bit for each token, from the lowest of its first byte.
  void Restrict(std::span<const std::byte> allowed);

  // The token at `uniform`, from 0 to 1, of the distribution in order of ids, before top-p. If
  // top-p drops it, the token at `spare` of what is left. It uses up the row.
  int Draw(const Truncation& truncation, double uniform, double spare);

  // The logarithm of the softmax's denominator.
  double LogTotal();
  // Likeliest first.
  std::vector<int32_t> Likeliest(int count);

 private:
  int size() const { return CeilDiv(tokens_, kLogitRun) * kLogitRun; }
  // Throws if the row has no distribution.
  float Top() const;
  Tally TallyFrom(float floor, int first, int count, bool weighed) const;
  std::span<int32_t> Ranked(float floor, float ceiling);
  // Raises a floor that `above` tokens reach, to that of the fewest likeliest tokens whose count,
  // or weight, reaches `goal`. Tokens that tie with the last of those and are not needed are taken
  // out of the row.
  float Cut(float floor, int above, float top, double goal, bool by_weight);
  float CutToCount(float top, int64_t count);
  int DrawFrom(float floor, float top, const Truncation& truncation, double uniform, double spare);
  int Locate(float floor, double uniform);

  const Kernels& kernels_;
  int tokens_ = 0;
  Scratch<float> memory_;              // aligned and on huge pages, which halves the time of a pass
  std::span<float> values_, weights_;  // padded with tokens that are never chosen
  std::vector<int32_t> ids_;
  std::vector<uint32_t> allowed_;
  std::vector<double> totals_;
};

}  // namespace moesplit
