// Sends one layer's work to the nodes, adds up their replies, and sends again what is lost.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <stdexcept>

#include "fleet/pieces.h"
#include "fleet/routes.h"
#include "loop/exchanger.h"
#include "runtime/memory.h"
#include "runtime/wire.h"

namespace moesplit {

// Node after node has failed within one exchange.
struct NodesFailing : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Some expert has no node at the moment. The step can be run again when it has.
struct Uncovered : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Its exchanges are for one thread, and must not outlive it.
class Dispatcher : public Exchanger {
 public:
  Dispatcher(std::shared_ptr<Routes> routes, const PieceLimits& limits)
      : routes_(std::move(routes)), limits_(limits) {}

  std::unique_ptr<Pending> Send(const RoutedTokens& routed) override;

  void set_gathers(bool gathers) { limits_.gathers = gathers; }

  // Any thread may use these.
  std::shared_ptr<Routes> routes() const;
  void set_routes(std::shared_ptr<Routes> routes);
  std::atomic<int64_t> exchanges = 0;
  // Nodes work side by side, so only the slowest in each exchange counts as the experts' time. The
  // hop is what else Send and Receive took; a shared expert runs between the two.
  std::atomic<int64_t> experts_ns = 0, hop_ns = 0;

 protected:
  // Replaces the routes, leaving out links that are broken.
  virtual void Reroute() = 0;

 private:
  class Exchange;

  mutable std::mutex mutex_;
  std::shared_ptr<Routes> routes_;
  PieceLimits limits_;
  // Working memory, which an exchange uses only within one call.
  Scratch<std::byte> hidden_, weights_;
  PartialSums partial_sums_;
};

}  // namespace moesplit
