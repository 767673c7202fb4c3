// How an indexer's choice turns into the keys that a token sees.
#pragma once

#include <algorithm>
#include <cstdint>

namespace moesplit {

// It chooses among whole groups of positions. A token also sees all that follows the last of those.
struct Grouping {
  int Candidates(int position) const { return (position + 1 - keeps_own) / size; }
  int KeyCount(int position, int top_k) const {
    return position + 1 - std::max(0, Candidates(position) - top_k) * size;
  }
  // Of a token's key, for a token that has more than top_k candidates.
  int PositionOf(int key, int position, const int32_t* chosen, int top_k) const {
    if (key < top_k * size) return chosen[key / size] * size + key % size;
    return key + (Candidates(position) - top_k) * size;
  }

  int size = 1;
  bool keeps_own = false;  // a token's own group is no candidate, even if it is whole
  int choosers = 1;        // one choice serves all KV heads, or each has its own
};

}  // namespace moesplit
