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
from moesplit.net.http2 import frames
from moesplit.net.http2.errors import ProtocolError
from moesplit.net.http2.frames import ACK, END_HEADERS, END_STREAM
from moesplit.net.http2.transport import Transport

_HEADER_BYTES = 64 << 10
_PRIORITY_BYTES = 5
_WORD = struct.Struct(">I")
_SETTING = struct.Struct(">HI")


class Stream(_kernels.Stream):
    def __init__(self, stream_id: int, peer_window: int) -> None:
        super().__init__(stream_id, peer_window)
        self.headers: dict[str, str] = {}  # the peer's, with its trailers


class _HeaderBlock(NamedTuple):
    stream_id: int
    flags: int  # of its first frame
    data: bytes


def _exactly(size: int, payload: bytes) -> bytes:
    if len(payload) != size:
        raise ProtocolError("a frame has the wrong length")
    return payload


def _number(payload: bytes) -> int:
    """Of 31 bits."""
    return int.from_bytes(_exactly(4, payload)) & 0x7FFFFFFF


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
        self._is_client = is_client
        self._decoder = hpack.Decoder(max_header_list_size=_HEADER_BYTES)
        self._block: _HeaderBlock | None = None  # while it is unfinished
        self._last_stream_id = 0
        self._peer_window = self.send_window

        settings = {
            frames.INITIAL_WINDOW_SIZE: self.own_window,
            frames.MAX_FRAME_SIZE: _kernels.FRAME_BYTES,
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
            self.queue_frame(frames.RST_STREAM, 0, stream.id, _WORD.pack(frames.NO_ERROR))
        self.flush()

    def close(self, code: int = frames.NO_ERROR) -> None:
        with suppress(OSError):
            self.send_last(frames.GOAWAY, struct.pack(">II", self._last_stream_id, code))
        self.transport.close()

    def on_frame(self, kind: int, flags: int, stream_id: int, payload: bytes) -> None:
        stream = self.stream if self.stream and self.stream.id == stream_id else None
        if self.in_header_block != (kind == frames.CONTINUATION):
            raise ProtocolError("a header block is out of order")
        if kind in (frames.HEADERS, frames.CONTINUATION):
            self._on_fragment(stream_id, flags, payload)
        elif kind == frames.SETTINGS and not flags & ACK:
            self._on_settings(payload)
        elif kind == frames.PING and not flags & ACK:
            self.queue_frame(frames.PING, ACK, 0, _exactly(8, payload))
        elif kind == frames.WINDOW_UPDATE:
            increment = _number(payload)
            if stream:
                stream.send_window += increment
            elif stream_id == 0:
                self.send_window += increment
        elif kind == frames.RST_STREAM and stream:
            stream.ended = stream.reset = True
        elif kind == frames.GOAWAY and self._is_client and self.stream:
            # A stream that the server has taken may go on. Any other never will.
            if _number(payload[:4]) < self.stream.id:
                self.stream.ended = self.stream.reset = True
        elif kind == frames.PUSH_PROMISE:
            raise ProtocolError("push is not enabled")

    def _queue_headers(self, stream: Stream, headers: dict[str, str], flags: int) -> None:
        # Never indexed, so that the peer's table size is of no concern.
        block = hpack.Encoder().encode([(*header, True) for header in headers.items()])
        self.queue_frame(frames.HEADERS, flags, stream.id, block)

    def _on_fragment(self, stream_id: int, flags: int, payload: bytes) -> None:
        if self._block is None:
            skipped = _PRIORITY_BYTES if flags & frames.PRIORITY else 0
            block = _HeaderBlock(stream_id, flags, payload[skipped:])
        else:
            block = self._block._replace(data=self._block.data + payload)
        if block.stream_id != stream_id or len(block.data) > _HEADER_BYTES:
            raise ProtocolError("a header block is out of order, or too long")
        self.in_header_block = not flags & END_HEADERS
        self._block = block if self.in_header_block else None
        if not self.in_header_block:
            self._on_headers(block)

    def _on_headers(self, block: _HeaderBlock) -> None:
        stream_id, flags, data = block
        try:
            pairs = self._decoder.decode(data, raw=True)
        except hpack.HPACKError as error:
            raise ProtocolError(f"the headers cannot be decoded: {error}") from None
        if not self._is_client and stream_id > self._last_stream_id:
            self._last_stream_id = stream_id
            if self.stream and not self.stream.reset:
                self.queue_frame(frames.RST_STREAM, 0, stream_id, _WORD.pack(frames.REFUSED_STREAM))
                return
            self.open_stream(stream_id)
        if self.stream and self.stream.id == stream_id and not self.stream.ended:
            if self.stream.headers and not flags & END_STREAM:
                raise ProtocolError("trailers must end their stream")
            self.stream.headers |= {str(k, "latin-1"): str(v, "latin-1") for k, v in pairs}
            self.stream.ended = bool(flags & END_STREAM)

    def _on_settings(self, payload: bytes) -> None:
        whole_bytes = len(payload) // _SETTING.size * _SETTING.size
        for key, value in _SETTING.iter_unpack(_exactly(whole_bytes, payload)):
            if key == frames.INITIAL_WINDOW_SIZE:
                if self.stream:
                    self.stream.send_window += value - self._peer_window
                self._peer_window = value
            elif key == frames.MAX_FRAME_SIZE:
                if not 1 << 14 <= value < 1 << 24:
                    raise ProtocolError(f"frames cannot be limited to {value} bytes")
                self.peer_frame_bytes = value
        self.settled = True
        self.queue_frame(frames.SETTINGS, ACK, 0, b"")
