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
  Lane lane(*this, exchanger, tokens, outputs);
  while (lane.Advance(observer)) continue;
}

bool StepProgram::Lane::Advance(StepObserver& observer) {
  if (float* sums = std::exchange(awaited_sums_, nullptr)) {
    if (pending_) std::exchange(pending_, nullptr)->Receive(sums);
    observer.AfterLayer();
  }
  while (next_ < program_.actions_.size()) {
    const auto& action = program_.actions_[next_++];
    if (const auto* segment = std::get_if<std::shared_ptr<Segment>>(&action)) {
      running_ = segment->get();
      running_->Launch();
    } else if (const auto* send = std::get_if<Send>(&action)) {
      RoutedTokens routed = send->routed;
      routed.tokens = send->outputs_only ? outputs_ : tokens_;
      Require(routed.tokens <= send->routed.tokens, "the step is larger than its buffers");
      if (routed.tokens <= 0) continue;
      Wait();
      pending_ = exchanger_.Send(routed);
    } else {
      awaited_sums_ = std::get<Receive>(action).sums;
      return true;
    }
  }
  Wait();
  return false;
}

void StepProgram::Lane::Wait() {
  if (running_) std::exchange(running_, nullptr)->Wait();
}

void RunInTurns(StepProgram::Lane first, StepProgram::Lane second, StepObserver& observer) {
  for (bool has_more = true; has_more;) {
    has_more = first.Advance(observer);
    has_more |= second.Advance(observer);
  }
}

}  // namespace moesplit
