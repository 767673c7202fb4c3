"""HTTP/2 for one stream at a time, read and written by the thread that uses it (RFC 9113)."""

import select
import socket
import struct
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import hpack

from moesplit.arrays import Bytes
from moesplit.system import keep_alive

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, RST_STREAM, SETTINGS, PING, GOAWAY = 0, 1, 3, 4, 6, 7
PUSH_PROMISE, WINDOW_UPDATE, CONTINUATION = 5, 8, 9
END_STREAM, ACK, END_HEADERS, PADDED, PRIORITY = 1, 1, 4, 8, 32
NO_ERROR, PROTOCOL_ERROR, REFUSED_STREAM = 0, 1, 7
ENABLE_PUSH, MAX_CONCURRENT_STREAMS, INITIAL_WINDOW_SIZE, MAX_FRAME_SIZE = 2, 3, 4, 5

_FRAME = struct.Struct(">IBI")  # length << 8 | type, flags, stream
_WORD = struct.Struct(">I")
_DEFAULT_WINDOW, _MAX_WINDOW = 65535, 2**31 - 1
_FRAME_BYTES = 1 << 20  # the most that we take in one frame
_READ_BYTES = 64 << 10
_CREDIT_BYTES = 16 << 20  # windows are reopened in steps of this
_HEADER_BYTES = 64 << 10
_BACKLOG = 1024  # replies that we hold for a peer that pings and does not read


class ProtocolError(ConnectionError):
    """The peer broke the rules of HTTP/2."""


@dataclass(slots=True)
class Stream:
    id: int
    send_window: int
    receive_window: int
    headers: dict[str, str] = field(default_factory=dict)  # the peer's, with its trailers
    ended: bool = False  # the peer will send no more
    reset: bool = False  # and neither may we
    buffer: memoryview = field(default_factory=lambda: memoryview(b""))
    start: int = 0  # buffer[start:end] has arrived and is unread
    end: int = 0
    owed: int = 0  # read, and not yet given back to the peer's window

    def room(self, size: int) -> memoryview:
        """Where the next bytes go. The caller then advances `end`."""
        if self.start == self.end:
            self.start = self.end = 0
        if self.end + size > len(self.buffer):
            unread = self.end - self.start
            buffer = self.buffer
            if unread + size > len(buffer) // 2:
                buffer = memoryview(bytearray(2 * (unread + size)))
            buffer[:unread] = self.buffer[self.start : self.end]
            self.buffer, self.start, self.end = buffer, 0, unread
        return self.buffer[self.end : self.end + size]


def _frame(kind: int, flags: int, stream_id: int, payload: bytes = b"") -> bytes:
    return _FRAME.pack(len(payload) << 8 | kind, flags, stream_id) + payload


class Connection:
    """Methods raise OSError when the connection is lost, and TimeoutError after `deadline`."""

    def __init__(self, sock: socket.socket, is_client: bool, max_unread_bytes: int) -> None:
        sock.setblocking(True)
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            keep_alive(sock)
        self.stream: Stream | None = None
        self.deadline: float | None = None  # by time.monotonic
        self.settled = False  # the peer's settings have arrived
        self._sock = sock
        self._is_client = is_client
        self._preface = b"" if is_client else PREFACE  # what must still arrive
        self._inbox, self._filled = memoryview(bytearray(_FRAME_BYTES + _FRAME.size)), 0
        self._rest: tuple[Stream, int, int] | None = None  # a DATA frame's flags and missing bytes
        self._outbox: list[Bytes] = []
        self._replies: list[bytes] = []  # sent between frames, once the outbox is empty
        self._decoder = hpack.Decoder(max_header_list_size=_HEADER_BYTES)
        self._block: tuple[int, int, bytes] | None = None  # stream, flags, unfinished headers
        self._last_stream_id = 0
        self._own_window = max_unread_bytes + 2 * _CREDIT_BYTES
        self._owed = 0
        self._send_window = self._peer_window = _DEFAULT_WINDOW
        self._peer_frame_bytes = 16384

        settings = {INITIAL_WINDOW_SIZE: self._own_window, MAX_FRAME_SIZE: _FRAME_BYTES}
        settings |= {ENABLE_PUSH: 0} if is_client else {MAX_CONCURRENT_STREAMS: 1}
        self._outbox += [
            PREFACE * is_client
            + _frame(SETTINGS, 0, 0, b"".join(struct.pack(">HI", *s) for s in settings.items()))
            + _frame(WINDOW_UPDATE, 0, 0, _WORD.pack(self._own_window))
        ]

    def open_stream(self) -> Stream:
        """Starts a client's only stream."""
        self.stream = Stream(1, self._peer_window, self._own_window)
        return self.stream

    def send_headers(self, stream: Stream, headers: dict[str, str], end: bool = False) -> None:
        # Never indexed, so that the peer's table size is of no concern.
        block = hpack.Encoder().encode([(*header, True) for header in headers.items()])
        self._outbox.append(_frame(HEADERS, END_HEADERS | END_STREAM * end, stream.id, block))
        self._flush()

    def send_data(self, stream: Stream, parts: Sequence[Bytes], size: int) -> None:
        """Sends `size` bytes in all, without copying them. Stops early if the stream is reset."""
        pending = list(parts)
        while size and not stream.reset:
            if self._replies:  # the peer's new settings hold only once we have acknowledged them
                self._flush()
            allowed = min(size, self._peer_frame_bytes, self._send_window, stream.send_window)
            if allowed <= 0:
                self.receive()
                continue
            self._outbox.append(_FRAME.pack(allowed << 8 | DATA, 0, stream.id))
            self._outbox += pending if allowed == size else _take(pending, allowed)
            self._send_window -= allowed
            stream.send_window -= allowed
            size -= allowed
            self._flush()

    def consume(self, stream: Stream, size: int) -> memoryview:
        """Takes bytes that have arrived. They stay valid until the next call on this connection."""
        stream.start += size
        stream.owed += size
        if stream.owed >= _CREDIT_BYTES and not stream.ended:
            self._replies.append(_frame(WINDOW_UPDATE, 0, stream.id, _WORD.pack(stream.owed)))
            stream.receive_window += stream.owed
            stream.owed = 0
        return stream.buffer[stream.start - size : stream.start]

    def put_back(self, stream: Stream, data: memoryview) -> None:
        """Makes what `receive` returned unread again."""
        stream.room(len(data))[:] = data
        stream.end += len(data)
        stream.owed -= len(data)

    def finish(self, stream: Stream, trailers: dict[str, str]) -> None:
        """Ends a server's stream, whether or not the client has finished sending."""
        if self.stream is stream:
            self.stream = None
        if not stream.reset:
            if not stream.ended:
                self._replies.append(_frame(RST_STREAM, 0, stream.id, _WORD.pack(NO_ERROR)))
            self.send_headers(stream, trailers, end=True)

    def receive(self, direct: Stream | None = None) -> memoryview | None:
        """Waits for the peer, and handles whatever it sent.

        Usually that is one small DATA frame. If it is for `direct`, which must have nothing unread,
        it is returned as if consumed. Python runs from cold caches here, so every call saved shows.
        """
        if (self._outbox or self._replies) and self._flush():
            return None
        if self.deadline is not None:
            self._wait(select.POLLIN)
        if direct is None or self._filled or self._rest or self._block:
            self._read(patient=self.deadline is None)
            return None
        received = self._sock.recv_into(self._inbox, _READ_BYTES)
        size = received - 9
        if (
            size > 0
            and _FRAME.unpack_from(self._inbox) == (size << 8 | DATA, 0, direct.id)
            and self._owed + size < _CREDIT_BYTES > direct.owed + size
        ):
            self._owed += size
            direct.owed += size
            direct.receive_window -= size
            return self._inbox[9:received]
        self._parse(received)
        return None

    def await_hangup(self, timeout_s: float) -> bool:
        """Whether the peer has left by then. It reads nothing, so any thread may call it."""
        poller = select.poll()
        poller.register(self._sock, select.POLLHUP | getattr(select, "POLLRDHUP", 0))
        return bool(poller.poll(timeout_s * 1000))

    def interrupt(self) -> None:
        """Makes a call that is waiting on another thread fail."""
        with suppress(OSError):
            self._sock.shutdown(socket.SHUT_RDWR)

    def close(self, code: int = NO_ERROR) -> None:
        goaway = _frame(GOAWAY, 0, 0, struct.pack(">II", self._last_stream_id, code))
        with suppress(OSError):
            if not self._outbox:  # or it might land inside a frame
                self._sock.send(goaway, socket.MSG_DONTWAIT)
        self._sock.close()

    def _wait(self, events: int) -> int:
        poller = select.poll()
        poller.register(self._sock, events)
        while self.deadline is None or (left_s := self.deadline - time.monotonic()) > 0:
            if ready := poller.poll(None if self.deadline is None else min(left_s, 3600) * 1000):
                return ready[0][1]
        raise TimeoutError("the deadline has passed")

    def _flush(self) -> bool:
        """Reads while the socket is full, so that two writers cannot deadlock. Says if it did."""
        outbox, has_read = self._outbox, False
        while outbox or self._replies:
            if not outbox:
                outbox.append(b"".join(self._replies))
                self._replies.clear()
            try:
                sent = self._sock.sendmsg(outbox, (), socket.MSG_DONTWAIT)
            except BlockingIOError:
                if self._wait(select.POLLIN | select.POLLOUT) != select.POLLOUT:
                    self._read(patient=False)
                    has_read = True
                continue
            if sent == sum(map(len, outbox)):
                outbox.clear()
            else:
                _take(outbox, sent)
        return has_read

    def _read(self, patient: bool) -> None:
        if self._rest:
            self._read_rest(*self._rest, patient)
            return
        self._parse(self._sock.recv_into(self._inbox[self._filled : self._filled + _READ_BYTES]))

    def _parse(self, received: int) -> None:
        inbox = self._inbox
        if not received:
            raise ConnectionError("the connection was closed")
        start, end = 0, self._filled + received
        if self._preface:
            start = min(end, len(self._preface))
            if inbox[:start] != self._preface[:start]:
                raise ProtocolError("the peer does not speak HTTP/2")
            self._preface = self._preface[start:]
        while end - start >= 9:
            head, flags, stream_id = _FRAME.unpack_from(inbox, start)
            if head >> 8 > _FRAME_BYTES:
                raise ProtocolError("the peer does not speak HTTP/2, or its frame is too long")
            stop = start + 9 + (head >> 8)
            if stop > end:
                stream = self.stream
                plain_data = head & 255 == DATA and not (flags & PADDED or self._block)
                if plain_data and stream and stream.id == stream_id and not stream.ended:
                    self._on_data(stream, 0, inbox[start + 9 : end], head >> 8)
                    self._rest, start = (stream, flags, stop - end), end
                break
            self._handle(head & 255, flags, stream_id & _MAX_WINDOW, inbox[start + 9 : stop])
            start = stop
        self._filled = end - start
        if start and self._filled:
            inbox[: self._filled] = inbox[start:end]

    def _read_rest(self, stream: Stream, flags: int, missing: int, patient: bool) -> None:
        """Most of a large frame goes straight from the socket to its stream, in one call."""
        received = self._sock.recv_into(stream.room(missing), 0, socket.MSG_WAITALL * patient)
        if not received:
            raise ConnectionError("the connection was closed")
        stream.end += received
        self._rest = (stream, flags, missing - received) if received < missing else None
        stream.ended = not self._rest and bool(flags & END_STREAM)

    def _handle(self, kind: int, flags: int, stream_id: int, payload: memoryview) -> None:
        stream = self.stream if self.stream and self.stream.id == stream_id else None
        if (self._block is not None) != (kind == CONTINUATION):
            raise ProtocolError("a header block is out of order")
        if kind == DATA:
            self._on_data(stream, flags, payload, len(payload))
        elif kind in (HEADERS, CONTINUATION):
            self._on_headers(stream_id, flags, payload)
        elif kind == SETTINGS and not flags & ACK:
            self._on_settings(payload)
        elif kind == PING and not flags & ACK:
            self._replies.append(_frame(PING, ACK, 0, bytes(_exactly(8, payload))))
        elif kind == WINDOW_UPDATE:
            increment = _WORD.unpack(_exactly(4, payload))[0] & _MAX_WINDOW
            if stream:
                stream.send_window += increment
            elif stream_id == 0:
                self._send_window += increment
        elif kind == RST_STREAM and stream:
            stream.ended = stream.reset = True
        elif kind == GOAWAY and self._is_client and self.stream:
            # A stream that the server has taken may go on. Any other never will.
            if _WORD.unpack(_exactly(4, payload[:4]))[0] & _MAX_WINDOW < self.stream.id:
                self.stream.ended = self.stream.reset = True
        elif kind == PUSH_PROMISE:
            raise ProtocolError("push is not enabled")
        if len(self._replies) > _BACKLOG:
            raise ProtocolError("the peer asks for replies faster than it reads them")

    def _on_data(self, stream: Stream | None, flags: int, payload: memoryview, size: int) -> None:
        self._owed += size
        if self._owed >= _CREDIT_BYTES:
            self._replies.append(_frame(WINDOW_UPDATE, 0, 0, _WORD.pack(self._owed)))
            self._owed = 0
        if stream is None or stream.ended:
            return
        stream.receive_window -= size
        if stream.receive_window < 0:
            raise ProtocolError("the peer overran its flow-control window")
        data = _unpadded(payload) if flags & PADDED else payload
        stream.owed += len(payload) - len(data)
        if data:
            stream.room(len(data))[:] = data
            stream.end += len(data)
        stream.ended = bool(flags & END_STREAM)

    def _on_headers(self, stream_id: int, flags: int, payload: memoryview) -> None:
        if self._block is None:
            fragment = _unpadded(payload) if flags & PADDED else payload
            self._block = (stream_id, flags, bytes(fragment[5 if flags & PRIORITY else 0 :]))
        else:
            self._block = (*self._block[:2], self._block[2] + payload)
        if self._block[0] != stream_id or len(self._block[2]) > _HEADER_BYTES:
            raise ProtocolError("a header block is out of order, or too long")
        if not flags & END_HEADERS:
            return
        (_, flags, block), self._block = self._block, None
        try:
            pairs = self._decoder.decode(block, raw=True)
        except hpack.HPACKError as error:
            raise ProtocolError(f"the headers cannot be decoded: {error}") from None
        if not self._is_client and stream_id > self._last_stream_id:
            self._last_stream_id = stream_id
            if self.stream and not self.stream.reset:
                self._replies.append(_frame(RST_STREAM, 0, stream_id, _WORD.pack(REFUSED_STREAM)))
                return
            self.stream = Stream(stream_id, self._peer_window, self._own_window)
        if self.stream and self.stream.id == stream_id and not self.stream.ended:
            if self.stream.headers and not flags & END_STREAM:
                raise ProtocolError("trailers must end their stream")
            self.stream.headers |= {str(k, "latin-1"): str(v, "latin-1") for k, v in pairs}
            self.stream.ended = bool(flags & END_STREAM)

    def _on_settings(self, payload: memoryview) -> None:
        for key, value in struct.iter_unpack(">HI", _exactly(len(payload) // 6 * 6, payload)):
            if key == INITIAL_WINDOW_SIZE:
                if self.stream:
                    self.stream.send_window += value - self._peer_window
                self._peer_window = value
            elif key == MAX_FRAME_SIZE:
                if not 1 << 14 <= value < 1 << 24:
                    raise ProtocolError(f"frames cannot be limited to {value} bytes")
                self._peer_frame_bytes = value
        self.settled = True
        self._replies.append(_frame(SETTINGS, ACK, 0))


def _exactly(size: int, payload: memoryview) -> memoryview:
    if len(payload) != size:
        raise ProtocolError("a frame has the wrong length")
    return payload


def _unpadded(payload: memoryview) -> memoryview:
    if not payload or payload[0] >= len(payload):
        raise ProtocolError("a frame's padding is longer than the frame")
    return payload[1 : len(payload) - payload[0]]


def _take(parts: list[Bytes], size: int) -> list[Bytes]:
    """Moves the first `size` bytes out of `parts`."""
    taken = []
    while size and len(parts[0]) <= size:
        size -= len(parts[0])
        taken.append(parts.pop(0))
    if size:
        whole = memoryview(parts[0])
        taken.append(whole[:size])
        parts[0] = whole[size:]
    return taken
