// The part of HTTP/2 (RFC 9113) that every exchange needs: framing, DATA, flow control, and gRPC's
// messages. A subclass gives all other frames their meaning.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "net/transport.h"

namespace moesplit {

struct Frame {
  int kind, flags;
  uint32_t stream_id;
  ByteSpan payload;
};

// One stream's state, and the bytes that have arrived on it.
struct Stream {
  Stream(uint32_t stream_id, int64_t peer_window) : id(stream_id), send_window(peer_window) {}

  const uint32_t id;
  int64_t send_window;
  bool ended = false;  // the peer will send no more
  bool reset = false;  // and neither may we

 private:
  friend class Connection;

  int64_t window_used = 0;  // by the peer
  int64_t owed = 0;         // of that, what has been read and can be given back
  std::shared_ptr<std::byte> buffer;
  size_t capacity = 0, start = 0, end = 0;  // [start, end) has arrived and is unread
};

// For one stream at a time, read and written by the thread that uses it. Methods throw as the
// transport does, and ProtocolError.
class Connection {
 public:
  static constexpr size_t kFrameBytes = 1 << 20;  // the most that we take in one frame

  // `preface` is what the peer must send before its first frame.
  Connection(std::shared_ptr<Transport> transport, size_t max_message_bytes, std::string preface);
  virtual ~Connection() = default;

  // What the peer may send on a stream before any of it is read.
  int64_t own_window() const;

  // Makes this the stream whose DATA is kept.
  void Select(std::shared_ptr<Stream> stream) { stream_ = std::move(stream); }
  // Frees the stream's buffer, and drops what still comes for it.
  void Release(Stream& stream);

  // These go out in order, between DATA frames.
  void QueueBytes(ByteSpan bytes);
  void QueueFrame(const Frame& frame);
  // Sends what is queued. Says if it read meanwhile.
  bool Flush();
  // Sends a last frame if that takes no waiting.
  void SendLast(const Frame& frame);
  // Waits for the peer, and handles whatever it sent.
  void Poll();

  // Sends the parts as one message, without copying them. Stops early if the stream is reset.
  void SendMessage(Stream& stream, std::span<const ByteSpan> parts);
  // Waits until a whole message is there. False once the peer is done. Throws CallError.
  bool AwaitMessage(Stream& stream);
  // The same, but takes the message, which is valid until the connection is next used.
  std::optional<ByteSpan> ReceiveMessage(Stream& stream);

  // Since the last message was sent. Any thread may ask.
  double IdleSeconds() const;
  // Of DATA frames, in both directions. Any thread may ask.
  int64_t data_bytes() const { return data_bytes_; }

  // The peer's control frames change these.
  int64_t send_window = 65535;
  size_t peer_frame_bytes = 16384;
  bool in_header_block = false;  // DATA is then out of order, and goes to OnFrame as well
  uint32_t last_stream_id = 0;   // later streams are idle

 protected:
  // For any frame but DATA. A padded HEADERS frame comes without its padding.
  virtual void OnFrame(const Frame& frame) = 0;
  // For every change in the size of the buffers. This may throw.
  virtual void Charge(int64_t bytes) = 0;

 private:
  // What has not arrived yet of a DATA frame.
  struct Rest {
    std::shared_ptr<Stream> stream;  // null if it is to be dropped
    int flags = 0;
    size_t missing = 0;
  };

  bool Write(std::span<ByteSpan> parts);
  void Read(bool patient);
  void ReadRest(bool patient);
  size_t SkipPreface(size_t available);
  void Parse(size_t received);
  void Handle(const Frame& frame);
  bool Accept(uint32_t stream_id, size_t frame_bytes);
  void Append(Stream& stream, ByteSpan data);
  std::byte* Room(Stream& stream, size_t bytes);
  void GiveBack(uint32_t stream_id, int64_t bytes);

  std::shared_ptr<Transport> transport_;
  size_t max_message_bytes_;
  std::string preface_;  // what must still arrive of it
  std::shared_ptr<Stream> stream_;
  std::shared_ptr<std::byte> inbox_;
  size_t filled_ = 0;
  bool inbox_charged_ = false;  // for more than one read's worth, which only odd frames need
  Rest rest_;
  int64_t owed_ = 0;  // to the connection's window
  std::string queued_;
  int queued_frames_ = 0;
  bool torn_ = false;  // a write stopped part of the way, and `queued_` starts with the remainder
  std::atomic<int64_t> sent_at_ns_, data_bytes_ = 0;
};

}  // namespace moesplit
