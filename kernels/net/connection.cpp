#include "net/connection.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "net/errors.h"
#include "runtime/check.h"
#include "runtime/clock.h"
#include "runtime/platform.h"

namespace moesplit {
namespace {

enum Kind { kData = 0, kHeaders = 1, kWindowUpdate = 8 };
enum Flag { kEndStream = 1, kPadded = 8 };

constexpr size_t kHeadBytes = 9;
constexpr size_t kPrefixBytes = 5;  // of a gRPC message: whether it is compressed, and its length
constexpr size_t kReadBytes = 64 << 10;
constexpr int64_t kCreditBytes = 16 << 20;  // windows are reopened in steps of this
constexpr int kBacklog = 1024;              // frames that we hold for a peer that does not read

uint32_t ReadBigEndian(const std::byte* from, int bytes) {
  uint32_t value = 0;
  for (int i = 0; i < bytes; ++i) value = value << 8 | static_cast<uint32_t>(from[i]);
  return value;
}

void WriteBigEndian(uint64_t value, int bytes, std::byte* to) {
  for (int i = 0; i < bytes; ++i) to[i] = static_cast<std::byte>(value >> 8 * (bytes - 1 - i));
}

std::array<std::byte, kHeadBytes> Head(size_t length, int kind, int flags, uint32_t stream_id) {
  std::array<std::byte, kHeadBytes> head;
  WriteBigEndian(length, 3, &head[0]);
  WriteBigEndian(kind, 1, &head[3]);
  WriteBigEndian(flags, 1, &head[4]);
  WriteBigEndian(stream_id, 4, &head[5]);
  return head;
}

ByteSpan Unpadded(const Frame& frame) {
  if (!(frame.flags & kPadded)) return frame.payload;
  const size_t size = frame.payload.size();
  const size_t padding = size > 0 ? static_cast<size_t>(frame.payload[0]) : 0;
  if (padding >= size) throw ProtocolError("a frame's padding is longer than the frame");
  return frame.payload.subspan(1, size - 1 - padding);
}

// Takes bytes off the front of `parts`, and hands each piece to `taken`.
template <class Taken>
void Take(std::span<ByteSpan>& parts, size_t bytes, Taken taken) {
  while (!parts.empty() && parts[0].size() <= bytes) {
    bytes -= parts[0].size();
    taken(parts[0]);
    parts = parts.subspan(1);
  }
  if (bytes == 0) return;
  taken(parts[0].first(bytes));
  parts[0] = parts[0].subspan(bytes);
}

void AppendTo(std::string& text, ByteSpan bytes) {
  text.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
}

}  // namespace

Connection::Connection(std::shared_ptr<Transport> transport, size_t max_message_bytes,
                       std::string preface)
    : transport_(std::move(transport)),
      max_message_bytes_(max_message_bytes),
      preface_(std::move(preface)),
      inbox_(Reserve(kHeadBytes + kFrameBytes)),
      sent_at_ns_(NowNs()) {}

int64_t Connection::own_window() const { return max_message_bytes_ + 2 * kCreditBytes; }

double Connection::IdleSeconds() const { return (NowNs() - sent_at_ns_) / 1e9; }

void Connection::Release(Stream& stream) {
  const int64_t freed = stream.capacity;
  stream.buffer.reset();
  stream.capacity = stream.start = stream.end = 0;
  if (rest_.stream.get() == &stream) rest_.stream.reset();
  if (stream_.get() == &stream) stream_.reset();
  Charge(-freed);
}

void Connection::QueueBytes(ByteSpan bytes) { AppendTo(queued_, bytes); }

void Connection::QueueFrame(const Frame& frame) {
  if (++queued_frames_ > kBacklog) {
    throw ProtocolError("the peer asks for replies faster than it reads them");
  }
  QueueBytes(Head(frame.payload.size(), frame.kind, frame.flags, frame.stream_id));
  QueueBytes(frame.payload);
}

bool Connection::Flush() {
  bool has_read = false;
  while (!queued_.empty()) {
    const std::string sending = std::exchange(queued_, {});
    queued_frames_ = 0;
    ByteSpan parts[] = {std::as_bytes(std::span(sending))};
    has_read |= Write(parts);
  }
  return has_read;
}

void Connection::SendLast(const Frame& frame) {
  if (torn_) return;  // it would land inside another frame
  const auto head = Head(frame.payload.size(), frame.kind, frame.flags, frame.stream_id);
  const ByteSpan parts[] = {head, frame.payload};
  transport_->Send(parts);
}

// Reads while the socket is full, so that two writers cannot deadlock. Says if it did.
bool Connection::Write(std::span<ByteSpan> parts) {
  bool has_read = false;
  try {
    while (!parts.empty()) {
      if (const size_t sent = transport_->Send(parts)) {
        Take(parts, sent, [](ByteSpan) {});
      } else if (transport_->AwaitRoom()) {
        Read(/*patient=*/false);
        has_read = true;
      }
    }
  } catch (const std::exception&) {  // after a deadline, the connection is still used
    std::string remainder;
    for (const ByteSpan part : parts) AppendTo(remainder, part);
    queued_.insert(0, remainder);
    torn_ = true;
    throw;
  }
  torn_ = false;
  return has_read;
}

void Connection::Poll() {
  if (!Flush()) Read(/*patient=*/true);
}

void Connection::SendMessage(Stream& stream, std::span<const ByteSpan> parts) {
  Require(parts.size() + 2 <= Transport::kMaxParts, "a message has too many parts");
  size_t left = 0;
  for (const ByteSpan part : parts) left += part.size();
  std::byte prefix[kPrefixBytes];
  WriteBigEndian(left, kPrefixBytes, prefix);
  left += kPrefixBytes;

  ByteSpan all[Transport::kMaxParts] = {prefix};
  std::ranges::copy(parts, all + 1);
  std::span<ByteSpan> unsent(all, 1 + parts.size());
  while (left > 0) {
    Flush();  // the peer's new settings hold only once we have acknowledged them
    if (stream.reset) return;
    const int64_t wanted = std::min(left, peer_frame_bytes);
    const int64_t allowed = std::min({wanted, send_window, stream.send_window});
    if (allowed <= 0) {
      Poll();
      continue;
    }
    const auto head = Head(allowed, kData, 0, stream.id);
    ByteSpan frame[Transport::kMaxParts] = {head};
    size_t count = 1;
    Take(unsent, allowed, [&](ByteSpan part) { frame[count++] = part; });
    send_window -= allowed;
    stream.send_window -= allowed;
    left -= allowed;
    data_bytes_.fetch_add(allowed, std::memory_order_relaxed);
    Write({frame, count});
  }
  sent_at_ns_.store(NowNs(), std::memory_order_relaxed);
}

bool Connection::AwaitMessage(Stream& stream) {
  for (;; Poll()) {
    const size_t unread = stream.end - stream.start;
    if (unread >= kPrefixBytes) {
      const std::byte* prefix = stream.buffer.get() + stream.start;
      const size_t size = ReadBigEndian(prefix + 1, 4);
      if (prefix[0] != std::byte{0}) {
        throw CallError(CallError::kUnimplemented, "compressed messages are not supported here");
      }
      if (size > max_message_bytes_) {
        throw CallError(CallError::kResourceExhausted,
                        Text("a message has ", size, " bytes; the limit is ", max_message_bytes_));
      }
      if (unread >= kPrefixBytes + size) return true;
    }
    if (!stream.ended) continue;
    if (unread == 0 || stream.reset) return false;
    throw CallError(CallError::kInternal, "the stream ended inside a message");
  }
}

std::optional<ByteSpan> Connection::ReceiveMessage(Stream& stream) {
  if (!AwaitMessage(stream)) return std::nullopt;
  const std::byte* prefix = stream.buffer.get() + stream.start;
  const size_t size = ReadBigEndian(prefix + 1, 4);
  stream.start += kPrefixBytes + size;
  stream.owed += kPrefixBytes + size;
  if (stream.owed >= kCreditBytes && !stream.ended) {
    stream.window_used -= stream.owed;
    GiveBack(stream.id, std::exchange(stream.owed, 0));
  }
  return ByteSpan(prefix + kPrefixBytes, size);
}

void Connection::GiveBack(uint32_t stream_id, int64_t bytes) {
  std::byte increment[4];
  WriteBigEndian(bytes, 4, increment);
  QueueFrame({kWindowUpdate, 0, stream_id, increment});
}

void Connection::Read(bool patient) {
  if (rest_.missing > 0) return ReadRest(patient);
  const size_t room = std::min(kReadBytes, kHeadBytes + kFrameBytes - filled_);
  Parse(transport_->Receive({inbox_.get() + filled_, room}, /*whole=*/false));
}

// Most of a large frame goes straight from the socket to its stream, in one call.
void Connection::ReadRest(bool patient) {
  if (!rest_.stream) {
    rest_.missing -=
        transport_->Receive({inbox_.get(), std::min(rest_.missing, kReadBytes)}, false);
    return;
  }
  Stream& stream = *rest_.stream;
  const size_t received =
      transport_->Receive({Room(stream, rest_.missing), rest_.missing}, patient);
  stream.end += received;
  rest_.missing -= received;
  if (rest_.missing > 0) return;
  stream.ended |= (rest_.flags & kEndStream) != 0;
  rest_.stream.reset();
}

size_t Connection::SkipPreface(size_t available) {
  const size_t count = std::min(available, preface_.size());
  if (std::memcmp(inbox_.get(), preface_.data(), count) != 0) {
    throw ProtocolError("the peer does not speak HTTP/2");
  }
  preface_.erase(0, count);
  return count;
}

void Connection::Parse(size_t received) {
  const std::byte* const end = inbox_.get() + filled_ + received;
  const std::byte* at = inbox_.get() + SkipPreface(received);
  while (static_cast<size_t>(end - at) >= kHeadBytes) {
    const size_t length = ReadBigEndian(at, 3);
    if (length > kFrameBytes) {
      throw ProtocolError("the peer does not speak HTTP/2, or its frame is too long",
                          ProtocolError::kFrameSize);
    }
    const size_t arrived = std::min<size_t>(length, end - at - kHeadBytes);
    const Frame frame = {static_cast<int>(at[3]),
                         static_cast<int>(at[4]),
                         ReadBigEndian(at + 5, 4) & 0x7FFFFFFF,
                         {at + kHeadBytes, arrived}};
    if (arrived == length) {
      Handle(frame);
    } else if (frame.kind == kData && !(frame.flags & kPadded) && !in_header_block) {
      rest_ = {Accept(frame.stream_id, length) ? stream_ : nullptr, frame.flags, length - arrived};
      if (rest_.stream) Append(*stream_, frame.payload);
    } else {
      if (length > kReadBytes && !std::exchange(inbox_charged_, true)) Charge(kFrameBytes);
      break;
    }
    at += kHeadBytes + arrived;
  }
  filled_ = end - at;
  if (at != inbox_.get()) std::memmove(inbox_.get(), at, filled_);
}

void Connection::Handle(const Frame& frame) {
  if (frame.kind == kHeaders) {
    OnFrame({frame.kind, frame.flags, frame.stream_id, Unpadded(frame)});
  } else if (frame.kind != kData || in_header_block) {
    OnFrame(frame);
  } else if (const ByteSpan data = Unpadded(frame); Accept(frame.stream_id, frame.payload.size())) {
    stream_->owed += frame.payload.size() - data.size();
    Append(*stream_, data);
    stream_->ended = frame.flags & kEndStream;
  }
}

// Counts a DATA frame against the windows, and says whether it is for the selected stream.
bool Connection::Accept(uint32_t stream_id, size_t frame_bytes) {
  if (stream_id % 2 == 0 || stream_id > last_stream_id) {
    throw ProtocolError("DATA came for a stream that was never opened");
  }
  data_bytes_.fetch_add(frame_bytes, std::memory_order_relaxed);
  owed_ += frame_bytes;
  if (owed_ >= kCreditBytes) GiveBack(0, std::exchange(owed_, 0));
  if (!stream_ || stream_->id != stream_id) return false;
  if (stream_->ended)
    throw ProtocolError("DATA came after the stream's end", ProtocolError::kStreamClosed);
  stream_->window_used += frame_bytes;
  if (stream_->window_used > own_window()) {
    throw ProtocolError("the peer overran its flow-control window", ProtocolError::kFlowControl);
  }
  return true;
}

void Connection::Append(Stream& stream, ByteSpan data) {
  if (data.empty()) return;
  std::memcpy(Room(stream, data.size()), data.data(), data.size());
  stream.end += data.size();
}

// Where the stream's next bytes go. The caller then advances its end.
std::byte* Connection::Room(Stream& stream, size_t bytes) {
  const size_t unread = stream.end - stream.start;
  if (unread == 0) stream.start = stream.end = 0;
  if (stream.end + bytes > stream.capacity) {
    const std::shared_ptr<std::byte> old = stream.buffer;
    if (const size_t capacity = 2 * (unread + bytes); capacity > stream.capacity) {
      Charge(capacity - stream.capacity);
      stream.buffer = Reserve(capacity);
      stream.capacity = capacity;
    }
    if (unread > 0) std::memmove(stream.buffer.get(), old.get() + stream.start, unread);
    stream.start = 0;
    stream.end = unread;
  }
  return stream.buffer.get() + stream.end;
}

}  // namespace moesplit
