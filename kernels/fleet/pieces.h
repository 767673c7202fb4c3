// Cuts one layer's work into messages.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "fleet/routes.h"
#include "loop/exchanger.h"

namespace moesplit {

// Some tokens, with some or all of their experts.
struct Work {
  std::vector<int32_t> rows;  // ascending
  std::vector<int32_t> ids;   // of those rows, with -1 where other work has the expert
  bool whole;                 // no other work has a part of these rows
  Strip strip = {};
};

// One message.
struct Piece {
  std::shared_ptr<Link> link;
  Work work;
  DType sum_dtype;
  bool racing = false;  // the tokens were divided among nodes that each have every expert
};

struct PieceLimits {
  size_t bytes;          // of one request's hidden states, or of one reply
  int enough_tokens;     // for each expert, from which it pays to read it on several nodes
  bool gathers = false;  // see Table::Owners
};

Work AllOf(const RoutedTokens& routed);

// In tokens through one expert.
int64_t CostOf(const Work& work);

// Work that is of one strip already goes to that strip's node.
std::vector<Piece> CutIntoPieces(const Work& work, const RoutedTokens& routed, Routes& routes,
                                 const PieceLimits& limits);

}  // namespace moesplit
