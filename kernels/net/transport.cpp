#include "net/transport.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "net/errors.h"
#include "runtime/clock.h"

namespace moesplit {
namespace {

constexpr int64_t kLongestPollMs = 3'600'000;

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
