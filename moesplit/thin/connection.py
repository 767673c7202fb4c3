"""HTTP/2 for one stream at a time, read and written by the thread that uses it."""

import mmap
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress

import hpack

from moesplit.arrays import Bytes
from moesplit.thin import frames
from moesplit.thin.frames import (
    ACK,
    DATA,
    END_HEADERS,
    END_STREAM,
    HEAD,
    PADDED,
    WORD,
    ProtocolError,
    exactly,
    frame,
    take,
    unpadded,
)
from moesplit.thin.stream import Stream
from moesplit.thin.transport import Transport

_DEFAULT_WINDOW, _MAX_WINDOW = 65535, 2**31 - 1
_FRAME_BYTES = 1 << 20  # the most that we take in one frame
_READ_BYTES = 64 << 10
_CREDIT_BYTES = 16 << 20  # windows are reopened in steps of this
_HEADER_BYTES = 64 << 10
_BACKLOG = 1024  # replies that we hold for a peer that pings and does not read


def _pages(size: int) -> memoryview:
    """Takes memory only as it fills, and gives it back to the system when it is dropped."""
    return memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE))


class Connection:
    """Methods raise OSError as the transport does."""

    def __init__(
        self,
        transport: Transport,
        is_client: bool,
        max_unread_bytes: int,
        charge: Callable[[int], None] = lambda nbytes: None,
    ) -> None:
        """`charge` hears of every change in the size of the buffers, and may raise OSError."""
        self.transport, self._charge = transport, charge
        self.stream: Stream | None = None
        self.settled = False  # the peer's settings have arrived
        self._is_client = is_client
        self._preface = b"" if is_client else frames.PREFACE  # what must still arrive
        self._inbox, self._filled = _pages(_FRAME_BYTES + HEAD.size), 0
        self._first_inbox = self._inbox[:_READ_BYTES]
        self._inbox_charged = False  # for more than that, which only odd frames need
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

        settings = {
            frames.INITIAL_WINDOW_SIZE: self._own_window,
            frames.MAX_FRAME_SIZE: _FRAME_BYTES,
        }
        settings |= {frames.ENABLE_PUSH: 0} if is_client else {frames.MAX_CONCURRENT_STREAMS: 1}
        self._outbox += [
            frames.PREFACE * is_client
            + frame(
                frames.SETTINGS, 0, 0, b"".join(struct.pack(">HI", *s) for s in settings.items())
            )
            + frame(frames.WINDOW_UPDATE, 0, 0, WORD.pack(self._own_window))
        ]

    def open_stream(self) -> Stream:
        """Starts a client's only stream."""
        self.stream = Stream(1, self._peer_window, self._own_window, self._allocate)
        return self.stream

    def send_headers(self, stream: Stream, headers: dict[str, str], end: bool = False) -> None:
        # Never indexed, so that the peer's table size is of no concern.
        block = hpack.Encoder().encode([(*header, True) for header in headers.items()])
        self._outbox.append(frame(frames.HEADERS, END_HEADERS | END_STREAM * end, stream.id, block))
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
            self._outbox.append(HEAD.pack(allowed << 8 | DATA, 0, stream.id))
            self._outbox += pending if allowed == size else take(pending, allowed)
            self._send_window -= allowed
            stream.send_window -= allowed
            size -= allowed
            self._flush()

    def consume(self, stream: Stream, size: int) -> memoryview:
        """Takes bytes that have arrived. They stay valid until the next call on this connection."""
        stream.start += size
        stream.owed += size
        if stream.owed >= _CREDIT_BYTES and not stream.ended:
            self._replies.append(frame(frames.WINDOW_UPDATE, 0, stream.id, WORD.pack(stream.owed)))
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
        self._charge(-len(stream.buffer))
        stream.buffer, stream.start, stream.end = memoryview(b""), 0, 0
        if not stream.reset:
            if not stream.ended:
                self._replies.append(
                    frame(frames.RST_STREAM, 0, stream.id, WORD.pack(frames.NO_ERROR))
                )
            self.send_headers(stream, trailers, end=True)

    def receive(self, direct: Stream | None = None) -> memoryview | None:
        """Waits for the peer, and handles whatever it sent.

        Usually that is one small DATA frame. If it is for `direct`, which must have nothing unread,
        it is returned as if consumed. Python runs from cold caches here, so every call saved shows.
        """
        if (self._outbox or self._replies) and self._flush():
            return None
        if direct is None or self._filled or self._rest or self._block:
            self._read(patient=True)
            return None
        received = self.transport.receive(self._first_inbox)
        size = received - 9
        if (
            size > 0
            and HEAD.unpack_from(self._inbox) == (size << 8 | DATA, 0, direct.id)
            and self._owed + size < _CREDIT_BYTES > direct.owed + size
        ):
            self._owed += size
            direct.owed += size
            direct.receive_window -= size
            return self._inbox[9:received]
        self._parse(received)
        return None

    def close(self, code: int = frames.NO_ERROR) -> None:
        goaway = frame(frames.GOAWAY, 0, 0, struct.pack(">II", self._last_stream_id, code))
        with suppress(OSError):
            if not self._outbox:  # or it might land inside a frame
                self.transport.send([goaway])
        self.transport.sock.close()

    def _allocate(self, size: int, replaced: int) -> memoryview:
        self._charge(size - replaced)
        return _pages(size)

    def _flush(self) -> bool:
        """Reads while the socket is full, so that two writers cannot deadlock. Says if it did."""
        outbox, has_read = self._outbox, False
        while outbox or self._replies:
            if not outbox:
                outbox.append(b"".join(self._replies))
                self._replies.clear()
            if not (sent := self.transport.send(outbox)):
                if self.transport.await_room():
                    self._read(patient=False)
                    has_read = True
                continue
            if sent == sum(map(len, outbox)):
                outbox.clear()
            else:
                take(outbox, sent)
        return has_read

    def _read(self, patient: bool) -> None:
        if self._rest:
            self._read_rest(*self._rest, patient)
            return
        self._parse(self.transport.receive(self._inbox[self._filled : self._filled + _READ_BYTES]))

    def _parse(self, received: int) -> None:
        inbox = self._inbox
        start, end = 0, self._filled + received
        if self._preface:
            start = min(end, len(self._preface))
            if inbox[:start] != self._preface[:start]:
                raise ProtocolError("the peer does not speak HTTP/2")
            self._preface = self._preface[start:]
        while end - start >= 9:
            head, flags, stream_id = HEAD.unpack_from(inbox, start)
            if head >> 8 > _FRAME_BYTES:
                raise ProtocolError("the peer does not speak HTTP/2, or its frame is too long")
            stop = start + 9 + (head >> 8)
            if stop > end:
                stream = self.stream
                plain_data = head & 255 == DATA and not (flags & PADDED or self._block)
                if plain_data and stream and stream.id == stream_id and not stream.ended:
                    self._on_data(stream, 0, inbox[start + 9 : end], head >> 8)
                    self._rest, start = (stream, flags, stop - end), end
                elif head >> 8 > _READ_BYTES and not self._inbox_charged:
                    self._inbox_charged = True
                    self._charge(_FRAME_BYTES)
                break
            self._handle(head & 255, flags, stream_id & _MAX_WINDOW, inbox[start + 9 : stop])
            start = stop
        self._filled = end - start
        if start and self._filled:
            inbox[: self._filled] = inbox[start:end]

    def _read_rest(self, stream: Stream, flags: int, missing: int, patient: bool) -> None:
        """Most of a large frame goes straight from the socket to its stream, in one call."""
        received = self.transport.receive(stream.room(missing), patient)
        stream.end += received
        self._rest = (stream, flags, missing - received) if received < missing else None
        stream.ended = not self._rest and bool(flags & END_STREAM)

    def _handle(self, kind: int, flags: int, stream_id: int, payload: memoryview) -> None:
        stream = self.stream if self.stream and self.stream.id == stream_id else None
        if (self._block is not None) != (kind == frames.CONTINUATION):
            raise ProtocolError("a header block is out of order")
        if kind == DATA:
            self._on_data(stream, flags, payload, len(payload))
        elif kind in (frames.HEADERS, frames.CONTINUATION):
            self._on_headers(stream_id, flags, payload)
        elif kind == frames.SETTINGS and not flags & ACK:
            self._on_settings(payload)
        elif kind == frames.PING and not flags & ACK:
            self._replies.append(frame(frames.PING, ACK, 0, bytes(exactly(8, payload))))
        elif kind == frames.WINDOW_UPDATE:
            increment = WORD.unpack(exactly(4, payload))[0] & _MAX_WINDOW
            if stream:
                stream.send_window += increment
            elif stream_id == 0:
                self._send_window += increment
        elif kind == frames.RST_STREAM and stream:
            stream.ended = stream.reset = True
        elif kind == frames.GOAWAY and self._is_client and self.stream:
            # A stream that the server has taken may go on. Any other never will.
            if WORD.unpack(exactly(4, payload[:4]))[0] & _MAX_WINDOW < self.stream.id:
                self.stream.ended = self.stream.reset = True
        elif kind == frames.PUSH_PROMISE:
            raise ProtocolError("push is not enabled")
        if len(self._replies) > _BACKLOG:
            raise ProtocolError("the peer asks for replies faster than it reads them")

    def _on_data(self, stream: Stream | None, flags: int, payload: memoryview, size: int) -> None:
        self._owed += size
        if self._owed >= _CREDIT_BYTES:
            self._replies.append(frame(frames.WINDOW_UPDATE, 0, 0, WORD.pack(self._owed)))
            self._owed = 0
        if stream is None or stream.ended:
            return
        stream.receive_window -= size
        if stream.receive_window < 0:
            raise ProtocolError("the peer overran its flow-control window")
        data = unpadded(payload) if flags & PADDED else payload
        stream.owed += len(payload) - len(data)
        if data:
            stream.room(len(data))[:] = data
            stream.end += len(data)
        stream.ended = bool(flags & END_STREAM)

    def _on_headers(self, stream_id: int, flags: int, payload: memoryview) -> None:
        if self._block is None:
            fragment = unpadded(payload) if flags & PADDED else payload
            self._block = (stream_id, flags, bytes(fragment[5 if flags & frames.PRIORITY else 0 :]))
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
                self._replies.append(
                    frame(frames.RST_STREAM, 0, stream_id, WORD.pack(frames.REFUSED_STREAM))
                )
                return
            self.stream = Stream(stream_id, self._peer_window, self._own_window, self._allocate)
        if self.stream and self.stream.id == stream_id and not self.stream.ended:
            if self.stream.headers and not flags & END_STREAM:
                raise ProtocolError("trailers must end their stream")
            self.stream.headers |= {str(k, "latin-1"): str(v, "latin-1") for k, v in pairs}
            self.stream.ended = bool(flags & END_STREAM)

    def _on_settings(self, payload: memoryview) -> None:
        for key, value in struct.iter_unpack(">HI", exactly(len(payload) // 6 * 6, payload)):
            if key == frames.INITIAL_WINDOW_SIZE:
                if self.stream:
                    self.stream.send_window += value - self._peer_window
                self._peer_window = value
            elif key == frames.MAX_FRAME_SIZE:
                if not 1 << 14 <= value < 1 << 24:
                    raise ProtocolError(f"frames cannot be limited to {value} bytes")
                self._peer_frame_bytes = value
        self.settled = True
        self._replies.append(frame(frames.SETTINGS, ACK, 0))
