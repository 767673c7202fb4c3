#include "fleet/link.h"

#include <algorithm>
#include <stdexcept>

#include "net/errors.h"
#include "runtime/clock.h"

namespace moesplit {
namespace {

constexpr size_t kSamples = 256;
// A reply that is read faster than this was there already, so its time says nothing of the hop.
constexpr int64_t kPromptNs = 10'000;

// Holds a time for as long as it lives, and leaves 0.
class Since {
 public:
  Since(std::atomic<int64_t>& since_ns, int64_t now_ns) : since_ns_(since_ns) {
    since_ns_.store(now_ns, std::memory_order_relaxed);
  }
  ~Since() { since_ns_.store(0, std::memory_order_relaxed); }

 private:
  std::atomic<int64_t>& since_ns_;
};

double SecondsSince(int64_t since_ns) { return since_ns == 0 ? 0 : (NowNs() - since_ns) / 1e9; }

}  // namespace

void Timings::Record(int64_t node_ns, int64_t whole_ns, bool waited) {
  ++exchanges;
  compute_ns += node_ns;
  std::lock_guard lock(mutex_);
  if (!waited && !recent_.empty()) return;
  if (recent_.size() == kSamples) recent_.pop_front();
  recent_.emplace_back(node_ns, whole_ns - node_ns);
}

std::vector<Timings::Sample> Timings::Recent() const {
  std::lock_guard lock(mutex_);
  return {recent_.begin(), recent_.end()};
}

Link::Link(bool is_compact, std::shared_ptr<Timings> timings)
    : compact(is_compact), timings_(std::move(timings)) {}

Link::Ticket Link::Send(const ExpertRequest& request) {
  const Ticket ticket = sent_++;
  wanted_.push_back({ticket, NowNs(), std::nullopt});
  PublishWait();
  const Since blocked(blocked_since_ns_, wanted_.back().sent_at_ns);
  std::lock_guard lock(in_use_);
  try {
    if (!broken_) SendMessage(Encoded(request).parts());
  } catch (const NetworkError& error) {
    Break(Text("was lost (", error.what(), ")"));
  } catch (const std::exception&) {  // part of the message may have left
    Break("was left in the middle of a request");
    Abandon(ticket);
    throw;
  }
  sent_by_ns_ = NowNs();
  return ticket;
}

std::optional<ExchangeResponse> Link::Receive(Ticket ticket, size_t sum_bytes) {
  std::optional<ExchangeResponse> response;
  Request& request = *Find(ticket);
  const int64_t asked_at_ns = NowNs();
  const Since blocked(blocked_since_ns_, asked_at_ns);
  std::lock_guard lock(in_use_);
  try {
    if (!broken_) response = DecodeResponse(ReplyTo(request), sum_bytes);
  } catch (const NetworkError& error) {
    Break(Text("was lost (", error.what(), ")"));
  } catch (const std::invalid_argument& error) {
    Break(Text("failed: ", error.what()));
  } catch (const std::exception&) {  // bytes that were read may be lost
    Break("was left in the middle of a reply");
    throw;
  }
  if (response && response->error) {  // out of memory, say: another node may do better
    Break("failed: " + response->error->message);
    response.reset();
  }
  if (response) {
    const int64_t now_ns = NowNs();
    // A node on our own core answers before the send returns.
    const bool waited = now_ns - asked_at_ns > kPromptNs || asked_at_ns - sent_by_ns_ < kPromptNs;
    timings_->Record(response->compute_ns, now_ns - request.sent_at_ns, waited);
  }
  Abandon(ticket);
  return response;
}

// Replies come in the order of the requests.
ByteSpan Link::ReplyTo(Request& request) {
  if (request.reply) return early_reply_ = std::move(*request.reply);
  for (;;) {
    const ByteSpan message = ReceiveMessage();
    const Ticket ticket = received_++;
    if (ticket == request.ticket) return message;
    if (const auto earlier = Find(ticket); earlier != wanted_.end()) {
      earlier->reply.emplace(message.begin(), message.end());
    }
  }
}

void Link::Abandon(Ticket ticket) {
  std::erase_if(wanted_, [&](const Request& request) { return request.ticket == ticket; });
  PublishWait();
}

std::vector<Link::Request>::iterator Link::Find(Ticket ticket) {
  return std::ranges::find(wanted_, ticket, &Request::ticket);
}

void Link::PublishWait() {
  const auto owed = std::ranges::find_if(wanted_, [](const Request& each) { return !each.reply; });
  owed_since_ns_.store(owed == wanted_.end() ? 0 : owed->sent_at_ns, std::memory_order_relaxed);
}

double Link::WaitedSeconds() const { return SecondsSince(owed_since_ns_); }

double Link::BlockedSeconds() const { return SecondsSince(blocked_since_ns_); }

std::optional<std::string> Link::problem() const {
  std::lock_guard lock(problem_mutex_);
  return broken_ ? std::optional(problem_) : std::nullopt;
}

void Link::Break(const std::string& problem) {
  std::lock_guard lock(problem_mutex_);
  if (!broken_.exchange(true)) problem_ = problem;
}

void Link::AwaitUnused() { std::lock_guard lock(in_use_); }

}  // namespace moesplit
