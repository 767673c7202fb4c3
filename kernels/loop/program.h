// A whole step as a list of actions, which one call runs.
#pragma once

#include <atomic>
#include <memory>
#include <variant>
#include <vector>

#include "loop/exchanger.h"
#include "loop/segment.h"

namespace moesplit {

// How other threads get a word in between two layers.
struct Interrupt {
  std::atomic<bool> requested = false;
};

class StepObserver {
 public:
  virtual ~StepObserver() = default;
  // Called with no exchange in flight. It may throw to drop the step.
  virtual void AfterLayer() = 0;
};

class StepProgram {
 public:
  void AddSegment(std::shared_ptr<Segment> segment);
  // `routed` has as many tokens as its arrays hold. With `outputs_only`, its rows are the outputs.
  void AddSend(const RoutedTokens& routed, bool outputs_only);
  // For the answer to the last send, and of its size.
  void AddReceive(float* sums);

  // Only so many rows are real, and padding reaches no expert. Returns when the device is done.
  void Run(Exchanger& exchanger, int tokens, int outputs, StepObserver& observer) const;

 private:
  struct Send {
    RoutedTokens routed;
    bool outputs_only;
  };
  struct Receive {
    float* sums;
  };

  std::vector<std::variant<std::shared_ptr<Segment>, Send, Receive>> actions_;
};

}  // namespace moesplit
