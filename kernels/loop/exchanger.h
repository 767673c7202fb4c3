// What a step needs of whoever computes its experts.
#pragma once

#include <cstdint>
#include <memory>

namespace moesplit {

// One layer's tokens and their experts. The arrays must stay as they are until the sums are in.
struct RoutedTokens {
  int layer, tokens, width, top_k;
  const float* hidden;   // [tokens][width]
  const int32_t* ids;    // [tokens][top_k]
  const float* weights;  // [tokens][top_k]
};

// An exchange in flight. Destroying it gives up the answer.
class Pending {
 public:
  virtual ~Pending() = default;
  // Writes [tokens][width]. It may be called once.
  virtual void Receive(float* sums) = 0;
};

class Exchanger {
 public:
  virtual ~Exchanger() = default;
  virtual std::unique_ptr<Pending> Send(const RoutedTokens& routed) = 0;
};

}  // namespace moesplit
