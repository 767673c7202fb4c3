#include "net/transport.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <thread>
#include <utility>

#include "net/errors.h"
#include "runtime/clock.h"

namespace moesplit {
namespace {

constexpr int64_t kLongestPollMs = 3'600'000;

constexpr int64_t kPollNs = 2'000'000;  // before a receive blocks
constexpr int64_t kWakeUpNs = 50'000;   // what a poll that finds its message is taken to save
constexpr int64_t kSliceNs = 500'000;   // a yield that takes longer is taken to be time lost
constexpr int64_t kForgivenNs = 2'000;  // with each receive, so that polling is tried again
constexpr int64_t kMostGainNs = 5'000'000;

[[noreturn]] void ThrowErrno() { throw NetworkError(std::generic_category().message(errno)); }

}  // namespace

size_t Transport::Send(std::span<const ByteSpan> parts) {
  iovec vectors[kMaxParts];
  msghdr message = {};
  message.msg_iov = vectors;
  for (const ByteSpan part : parts.first(std::min(parts.size(), kMaxParts))) {
    vectors[message.msg_iovlen++] = {const_cast<std::byte*>(part.data()), part.size()};
  }
  const ssize_t sent = sendmsg(descriptor_, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
  if (sent >= 0) return sent;
  if (errno == EAGAIN || errno == EINTR) return 0;
  ThrowErrno();
}

size_t Transport::Receive(std::span<std::byte> into, bool whole) {
  if (const size_t received = whole || deadline_ns_ ? 0 : Poll(into)) return received;
  for (;;) {
    if (deadline_ns_) Wait(POLLIN);
    const int flags = whole && !deadline_ns_ ? MSG_WAITALL : 0;
    const ssize_t received = recv(descriptor_, into.data(), into.size(), flags);
    if (received > 0) return received;
    if (received == 0) throw NetworkError("the connection was closed");
    if (errno != EINTR) ThrowErrno();
    OnSignal();
  }
}

// The next layer's message is usually close behind, and waking an idle core takes longer than the
// rest of the hop. Yielding lets a peer on this same core run. It also hands a whole time slice to
// any other busy process, so polling goes on only while it saves more than it loses.
size_t Transport::Poll(std::span<std::byte> into) {
  if (poll_gain_ns_ < 0) {
    poll_gain_ns_ += kForgivenNs;
    return 0;
  }
  const int64_t until_ns = NowNs() + kPollNs;
  for (int64_t now_ns = NowNs(); now_ns < until_ns;) {
    std::this_thread::yield();
    const int64_t before_ns = std::exchange(now_ns, NowNs());
    if (now_ns - before_ns > kSliceNs) {
      poll_gain_ns_ -= std::min(now_ns - before_ns, kMostGainNs);
      return 0;
    }
    const ssize_t received = recv(descriptor_, into.data(), into.size(), MSG_DONTWAIT);
    if (received > 0) poll_gain_ns_ = std::min(poll_gain_ns_ + kWakeUpNs, kMostGainNs);
    if (received >= 0 || errno != EAGAIN) return std::max<ssize_t>(received, 0);
  }
  return 0;
}

bool Transport::AwaitRoom() { return Wait(POLLIN | POLLOUT) != POLLOUT; }

int Transport::Wait(int events) {
  if (descriptor_ < 0) throw NetworkError("the connection was closed");
  pollfd watched = {descriptor_, static_cast<short>(events), 0};
  for (;;) {
    int64_t timeout_ms = kLongestPollMs;
    if (deadline_ns_) {
      const int64_t left_ns = *deadline_ns_ - NowNs();
      if (left_ns <= 0) throw DeadlinePassed();
      timeout_ms = std::min(timeout_ms, left_ns / 1'000'000 + 1);
    }
    const int ready = poll(&watched, 1, static_cast<int>(timeout_ms));
    if (ready > 0) return watched.revents;
    if (ready < 0 && errno != EINTR) ThrowErrno();
    if (ready < 0) OnSignal();
  }
}

void Transport::SetDeadline(std::optional<double> seconds_from_now) {
  constexpr double kCenturyS = 3e9;  // gRPC can ask for more than the clock holds
  deadline_ns_.reset();
  if (!seconds_from_now) return;
  deadline_ns_ = NowNs() + static_cast<int64_t>(std::min(*seconds_from_now, kCenturyS) * 1e9);
}

}  // namespace moesplit
