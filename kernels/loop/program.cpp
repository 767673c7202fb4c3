#include "loop/program.h"

#include <utility>

#include "runtime/check.h"

namespace moesplit {

void StepProgram::AddSegment(std::shared_ptr<Segment> segment) {
  actions_.emplace_back(std::move(segment));
}

void StepProgram::AddSend(const RoutedTokens& routed, bool outputs_only) {
  actions_.emplace_back(Send{routed, outputs_only});
}

void StepProgram::AddReceive(float* sums) { actions_.emplace_back(Receive{sums}); }

void StepProgram::Run(Exchanger& exchanger, int tokens, int outputs, StepObserver& observer) const {
  Segment* running = nullptr;
  const auto wait = [&] {
    if (running) std::exchange(running, nullptr)->Wait();
  };
  std::unique_ptr<Pending> pending;
  for (const auto& action : actions_) {
    if (const auto* segment = std::get_if<std::shared_ptr<Segment>>(&action)) {
      running = segment->get();
      running->Launch();
    } else if (const auto* send = std::get_if<Send>(&action)) {
      RoutedTokens routed = send->routed;
      routed.tokens = send->outputs_only ? outputs : tokens;
      Require(routed.tokens <= send->routed.tokens, "the step is larger than its buffers");
      if (routed.tokens <= 0) continue;
      wait();
      pending = exchanger.Send(routed);
    } else {
      if (pending) std::exchange(pending, nullptr)->Receive(std::get<Receive>(action).sums);
      observer.AfterLayer();
    }
  }
  wait();
}

}  // namespace moesplit
