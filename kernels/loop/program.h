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
  // It may throw to drop the step.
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

  // One run of a program, which stops before each answer that it would wait for.
  class Lane {
   public:
    Lane(const StepProgram& program, Exchanger& exchanger, int tokens, int outputs)
        : program_(program), exchanger_(exchanger), tokens_(tokens), outputs_(outputs) {}

    // Says whether there is more to do.
    bool Advance(StepObserver& observer);

   private:
    void Wait();

    const StepProgram& program_;
    Exchanger& exchanger_;
    int tokens_, outputs_;
    size_t next_ = 0;
    float* awaited_sums_ = nullptr;
    Segment* running_ = nullptr;
    std::unique_ptr<Pending> pending_;
  };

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

// One computes while the other's exchange is in flight. The first is never behind the second, whose
// tokens may therefore follow its own in one sequence.
void RunInTurns(StepProgram::Lane first, StepProgram::Lane second, StepObserver& observer);

}  // namespace moesplit
