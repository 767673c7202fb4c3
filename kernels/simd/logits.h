// Passes over a row of logits. Their lengths are multiples of kLogitRun.
#pragma once

#include "kernels.h"
#include "simd/math.h"
#include "simd/tiles.h"

namespace moesplit {
namespace {

constexpr int kChains = 4;  // of comparisons, which do not wait for each other
static_assert(kLogitRun % (kChains * kLanes) == 0);

float Largest(const float* logits, int count) {
  F32 tops[kChains];
  I32 faults = {};
  MOESPLIT_EACH(c, kChains) tops[c] = Splat(-kInfinity);
  for (int i = 0; i < count; i += kChains * kLanes) {
    MOESPLIT_EACH(c, kChains) {
      const F32 x = Load<F32>(logits + i + c * kLanes);
      tops[c] = Max(x, tops[c]);
      faults = x == x ? faults : Splat(1);
    }
  }
  if (SumOfLanes(ToFloat(faults)) > 0) return __builtin_nanf("");
  return MaxOfLanes(Max(Max(tops[0], tops[1]), Max(tops[2], tops[3])));
}

void Weigh(const float* logits, int count, float top, float scale, float* weights) {
  for (int i = 0; i < count; i += kLanes) {
    Store(weights + i, Exp((Load<F32>(logits + i) - top) * scale));
  }
}

template <int kFloors, bool kWeighed = true>
void TallyFrom(const float* logits, const float* weights, int count, const float* floors,
               Tally* out) {
  if (kWeighed && !weights) return TallyFrom<kFloors, false>(logits, logits, count, floors, out);
  I32 counts[kFloors] = {};
  F32 sums[kFloors][2] = {};
  for (int i = 0; i < count; i += 2 * kLanes) {
    MOESPLIT_EACH(c, 2) {
      const F32 x = Load<F32>(logits + i + c * kLanes), w = Load<F32>(weights + i + c * kLanes);
      MOESPLIT_EACH(f, kFloors) {
        counts[f] = x >= floors[f] ? counts[f] + 1 : counts[f];
        if (kWeighed) sums[f][c] = x >= floors[f] ? sums[f][c] + w : sums[f][c];
      }
    }
  }
  MOESPLIT_EACH(f, kFloors) {
    out[f] = {static_cast<int>(SumOfLanes(ToFloat(counts[f]))),
              SumOfLanes(sums[f][0] + sums[f][1])};
  }
}

int FindBetween(const float* logits, int count, float floor, float ceiling, int32_t* ids) {
  int found = 0;
  for (int i = 0; i < count; i += kLogitRun) {
    F32 best = Splat(-kInfinity);
    for (int at = i; at < i + kLogitRun; at += kLanes) {
      const F32 x = Load<F32>(logits + at);
      best = x < ceiling ? Max(x, best) : best;
    }
    if (MaxOfLanes(best) < floor) continue;
    for (int at = i; at < i + kLogitRun; ++at) {
      ids[found] = at;
      found += (logits[at] >= floor) & (logits[at] < ceiling);
    }
  }
  return found;
}

void Forbid(const uint32_t* allowed, int count, float* logits) {
  U32 bits;
  MOESPLIT_EACH(lane, kLanes) bits[lane] = 1u << lane;
  for (int i = 0; i < count; i += kLanes) {
    const U32 mine = (allowed[i / 32] >> i % 32) & bits;
    Store(logits + i, mine != 0 ? Load<F32>(logits + i) : Splat(-kInfinity));
  }
}

}  // namespace
}  // namespace moesplit
