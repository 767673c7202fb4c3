// The Exchange call to one node, as the engine's thread uses it.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "net/messages.h"

namespace moesplit {

// Of a node's exchanges, over all its links. Any thread may read them.
class Timings {
 public:
  using Sample = std::pair<int64_t, int64_t>;  // nanoseconds of computing, and of the rest

  void Record(int64_t node_ns, int64_t whole_ns, bool waited);
  // The oldest first.
  std::vector<Sample> Recent() const;

  std::atomic<int64_t> exchanges = 0, compute_ns = 0;
  std::atomic<int64_t> cost = 0;  // of what it has computed, as CostOf counts

 private:
  mutable std::mutex mutex_;
  std::deque<Sample> recent_;
};

// Once broken it stays so, and the node gets a new one. Several requests may be in flight, and
// their replies may be taken in any order.
class Link {
 public:
  using Ticket = uint64_t;

  Link(bool is_compact, std::shared_ptr<Timings> timings);
  virtual ~Link() = default;

  // A failure is left for Receive to report.
  Ticket Send(const ExpertRequest& request);
  // The sums are valid until the link is next used. Nothing, if the work must go to another node.
  std::optional<ExchangeResponse> Receive(Ticket ticket, size_t sum_bytes);
  // The reply is no longer wanted.
  void Abandon(Ticket ticket);

  // Any thread may call these five.
  std::optional<std::string> problem() const;
  // Only the first problem is kept.
  void Break(const std::string& problem);
  // Waits until the engine's thread has left the call. If the link is broken, it will not return.
  void AwaitUnused();
  // For how long the oldest reply that is wanted has been owed, or 0.
  double WaitedSeconds() const;
  // For how long the engine's thread has been inside Send or Receive, or 0. Only that is the node's
  // doing: a reply may be owed for longer, and lie unread behind another node's.
  double BlockedSeconds() const;

  Timings& timings() const { return *timings_; }

  const bool compact;
  double pace = 1;  // how much faster than its weight says it has lately been

 protected:
  // Both throw NetworkError when the call is over.
  virtual void SendMessage(std::span<const ByteSpan> parts) = 0;
  virtual ByteSpan ReceiveMessage() = 0;

 private:
  struct Request {
    Ticket ticket;
    int64_t sent_at_ns;
    std::optional<std::vector<std::byte>> reply;  // if it was read on the way to a later one
  };

  std::vector<Request>::iterator Find(Ticket ticket);
  ByteSpan ReplyTo(Request& request);
  void PublishWait();

  std::shared_ptr<Timings> timings_;
  std::vector<Request> wanted_;  // the oldest first
  Ticket sent_ = 0, received_ = 0;
  int64_t sent_by_ns_ = 0;  // when the last Send returned
  std::vector<std::byte> early_reply_;
  std::atomic<int64_t> owed_since_ns_ = 0, blocked_since_ns_ = 0;
  std::mutex in_use_;  // so that the socket is not closed under the engine
  mutable std::mutex problem_mutex_;
  std::string problem_;
  std::atomic<bool> broken_ = false;
};

}  // namespace moesplit
