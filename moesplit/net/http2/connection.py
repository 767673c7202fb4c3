"""HTTP/2's control frames, for one stream at a time.

The native base class (kernels/net/connection.h) cuts frames, carries DATA and counts the windows.
It calls `on_frame` for all else.
"""

import struct
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import hpack

from moesplit import _kernels
from moesplit.net.http2 import frames, rules
from moesplit.net.http2.errors import ProtocolError
from moesplit.net.http2.frames import ACK, END_HEADERS, END_STREAM
from moesplit.net.http2.transport import Transport

_HEADER_BYTES = 64 << 10
_MOST_FRAGMENTS = 256  # of one header block, since empty ones could go on for ever
_WORD = struct.Struct(">I")
_SETTING = struct.Struct(">HI")


class Stream(_kernels.Stream):
    def __init__(self, stream_id: int, peer_window: int) -> None:
        super().__init__(stream_id, peer_window)
        self.headers: dict[str, str] = {}  # the peer's, with its trailers


class _HeaderBlock(NamedTuple):
    stream_id: int
    flags: int  # of its first frame
    fragments: list[bytes]


def _number(payload: bytes) -> int:
    """Of 31 bits."""
    return int.from_bytes(payload[:4]) & 0x7FFFFFFF


class Connection(_kernels.Connection):
    """Methods raise OSError as the transport does."""

    def __init__(
        self,
        transport: Transport,
        is_client: bool,
        max_message_bytes: int,
        charge: Callable[[int], None] = lambda nbytes: None,
    ) -> None:
        """`charge` hears of every change in the size of the buffers, and may raise OSError."""
        super().__init__(transport, max_message_bytes, b"" if is_client else frames.PREFACE)
        self.transport = transport
        self.charge = charge
        self.stream: Stream | None = None
        self.settled = False  # the peer's settings have arrived
        self.peer_takes_streams = True
        self._is_client = is_client
        self._decoder = hpack.Decoder(max_header_list_size=_HEADER_BYTES)
        self._block: _HeaderBlock | None = None  # while it is unfinished
        self._peer_window = self.send_window

        settings = {
            frames.INITIAL_WINDOW_SIZE: self.own_window,
            frames.MAX_FRAME_SIZE: _kernels.FRAME_BYTES,
            frames.MAX_HEADER_LIST_SIZE: _HEADER_BYTES,
        }
        if is_client:
            self.queue_bytes(frames.PREFACE)
            settings[frames.ENABLE_PUSH] = 0
        else:
            settings[frames.MAX_CONCURRENT_STREAMS] = 1
        payload = b"".join(_SETTING.pack(*setting) for setting in settings.items())
        self.queue_frame(frames.SETTINGS, 0, 0, payload)
        self.queue_frame(frames.WINDOW_UPDATE, 0, 0, _WORD.pack(self.own_window))

    def open_stream(self, stream_id: int) -> Stream:
        self.stream = Stream(stream_id, self._peer_window)
        self.last_stream_id = stream_id
        self.select(self.stream)
        return self.stream

    def send_headers(self, stream: Stream, headers: dict[str, str]) -> None:
        self._queue_headers(stream, headers, END_HEADERS)
        self.flush()

    def finish(self, stream: Stream, trailers: dict[str, str]) -> None:
        """Ends a server's stream, whether or not the client has finished sending."""
        if self.stream is stream:
            self.stream = None
        self.release(stream)
        if stream.reset:
            return
        self._queue_headers(stream, trailers, END_HEADERS | END_STREAM)
        if not stream.ended:
            self._queue_reset(stream.id, frames.NO_ERROR)
        self.flush()

    def close(self, code: int = frames.NO_ERROR) -> None:
        peers_last_id = 0 if self._is_client else self.last_stream_id
        with suppress(OSError):
            self.send_last(frames.GOAWAY, struct.pack(">II", peers_last_id, code))
        self.transport.close()

    def on_frame(self, kind: int, flags: int, stream_id: int, payload: bytes) -> None:
        if self.in_header_block != (kind == frames.CONTINUATION):
            raise ProtocolError("a header block is out of order")
        if not self.settled and (kind != frames.SETTINGS or flags & ACK):
            raise ProtocolError("the peer's first frame must be its settings")
        rules.check_frame(kind, flags, stream_id, len(payload))
        if kind in (frames.HEADERS, frames.CONTINUATION):
            self._on_fragment(stream_id, flags, payload)
        elif kind == frames.SETTINGS and not flags & ACK:
            self._on_settings(payload)
        elif kind == frames.PING and not flags & ACK:
            self.queue_frame(frames.PING, ACK, 0, payload)
        elif kind == frames.WINDOW_UPDATE:
            self._on_window_update(stream_id, _number(payload))
        elif kind == frames.RST_STREAM:
            stream = self._current(stream_id)
            if stream:
                stream.ended = stream.reset = True
        elif kind == frames.GOAWAY and self._is_client:
            self._on_goaway(_number(payload))

    def _on_goaway(self, last_id: int) -> None:
        """A stream that the server has taken may go on. Any other never will."""
        if self.stream and last_id < self.stream.id:
            self.stream.ended = self.stream.reset = True

    def _current(self, stream_id: int) -> Stream | None:
        """None for a stream that is closed, on which frames may still be under way."""
        if stream_id % 2 == 0 or stream_id > self.last_stream_id:
            raise ProtocolError(f"stream {stream_id} was never opened")
        return self.stream if self.stream and self.stream.id == stream_id else None

    def _queue_reset(self, stream_id: int, code: int) -> None:
        self.queue_frame(frames.RST_STREAM, 0, stream_id, _WORD.pack(code))

    def _queue_headers(self, stream: Stream, headers: dict[str, str], flags: int) -> None:
        # Each block first sets the table's size to 0, which is within whatever the peer allows.
        encoder = hpack.Encoder()
        encoder.header_table_size = 0
        block = encoder.encode([(*header, True) for header in headers.items()])
        kind = frames.HEADERS
        size = self.peer_frame_bytes
        while len(block) > size:
            self.queue_frame(kind, flags & ~END_HEADERS, stream.id, block[:size])
            block = block[size:]
            kind = frames.CONTINUATION
            flags = END_HEADERS
        self.queue_frame(kind, flags, stream.id, block)

    def _on_fragment(self, stream_id: int, flags: int, payload: bytes) -> None:
        block = self._block or _HeaderBlock(stream_id, flags, [])
        has_priority = not block.fragments and flags & frames.HAS_PRIORITY
        block.fragments.append(payload[rules.PRIORITY_BYTES :] if has_priority else payload)
        if block.stream_id != stream_id:
            raise ProtocolError("a header block is out of order")
        if len(block.fragments) > _MOST_FRAGMENTS or sum(map(len, block.fragments)) > _HEADER_BYTES:
            raise ProtocolError("a header block is too long")
        self.in_header_block = not flags & END_HEADERS
        self._block = block if self.in_header_block else None
        if not self.in_header_block:
            self._on_headers(block)

    def _decoded(self, block: _HeaderBlock) -> list[tuple[str, str]]:
        try:
            pairs = self._decoder.decode(b"".join(block.fragments), raw=True)
        except hpack.HPACKError as error:
            problem = f"the headers cannot be decoded: {error}"
            raise ProtocolError(problem, frames.COMPRESSION_ERROR) from None
        return [(str(name, "latin-1"), str(value, "latin-1")) for name, value in pairs]

    def _on_headers(self, block: _HeaderBlock) -> None:
        headers = self._decoded(block)  # even if they are dropped, to keep the table in step
        is_last = bool(block.flags & END_STREAM)
        if not self._is_client and block.stream_id % 2 and block.stream_id > self.last_stream_id:
            self._on_request(block.stream_id, headers, is_last)
            return
        stream = self._current(block.stream_id)
        if stream is None:
            return
        if stream.ended:
            raise ProtocolError("headers came after the stream's end", frames.STREAM_CLOSED)
        if stream.headers and not is_last:
            raise ProtocolError("trailers must end their stream")
        if not rules.is_well_formed(headers, rules.TRAILERS if stream.headers else rules.RESPONSE):
            raise ProtocolError("the headers are malformed")
        is_interim = not stream.headers and dict(headers)[":status"].startswith("1")
        if not is_interim:
            stream.headers |= headers
        stream.ended = is_last

    def _on_request(self, stream_id: int, headers: list[tuple[str, str]], is_last: bool) -> None:
        self.last_stream_id = stream_id
        if not rules.is_well_formed(headers, rules.REQUEST):
            self._queue_reset(stream_id, frames.PROTOCOL_ERROR)
        elif self.stream and not self.stream.reset:
            self._queue_reset(stream_id, frames.REFUSED_STREAM)
        else:
            stream = self.open_stream(stream_id)
            stream.headers |= headers
            stream.ended = is_last

    def _on_window_update(self, stream_id: int, increment: int) -> None:
        if not increment:
            raise ProtocolError("a window cannot grow by nothing")
        owner = self._current(stream_id) if stream_id else self
        if owner:
            owner.send_window = rules.checked_window(owner.send_window + increment)

    def _on_settings(self, payload: bytes) -> None:
        for key, value in _SETTING.iter_unpack(payload):
            rules.check_setting(key, value, from_server=self._is_client)
            if key == frames.INITIAL_WINDOW_SIZE:
                if self.stream:
                    window = self.stream.send_window + value - self._peer_window
                    self.stream.send_window = rules.checked_window(window)
                self._peer_window = value
            elif key == frames.MAX_FRAME_SIZE:
                self.peer_frame_bytes = value
            elif key == frames.MAX_CONCURRENT_STREAMS:
                self.peer_takes_streams = value > 0
        self.settled = True
        self.queue_frame(frames.SETTINGS, ACK, 0, b"")
