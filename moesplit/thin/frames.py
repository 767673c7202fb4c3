"""The frames of HTTP/2 (RFC 9113)."""

import struct

from moesplit.arrays import Bytes

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, RST_STREAM, SETTINGS, PING, GOAWAY = 0, 1, 3, 4, 6, 7
PUSH_PROMISE, WINDOW_UPDATE, CONTINUATION = 5, 8, 9
END_STREAM, ACK, END_HEADERS, PADDED, PRIORITY = 1, 1, 4, 8, 32
NO_ERROR, PROTOCOL_ERROR, REFUSED_STREAM = 0, 1, 7
ENABLE_PUSH, MAX_CONCURRENT_STREAMS, INITIAL_WINDOW_SIZE, MAX_FRAME_SIZE = 2, 3, 4, 5

HEAD = struct.Struct(">IBI")  # length << 8 | type, flags, stream
WORD = struct.Struct(">I")


class ProtocolError(ConnectionError):
    """The peer broke the rules of HTTP/2."""


def frame(kind: int, flags: int, stream_id: int, payload: bytes = b"") -> bytes:
    return HEAD.pack(len(payload) << 8 | kind, flags, stream_id) + payload


def exactly(size: int, payload: memoryview) -> memoryview:
    if len(payload) != size:
        raise ProtocolError("a frame has the wrong length")
    return payload


def unpadded(payload: memoryview) -> memoryview:
    if not payload or payload[0] >= len(payload):
        raise ProtocolError("a frame's padding is longer than the frame")
    return payload[1 : len(payload) - payload[0]]


def take(parts: list[Bytes], size: int) -> list[Bytes]:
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
