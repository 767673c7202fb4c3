"""What RFC 9113 asks of a frame or a list of headers, whatever the connection's state."""

import re
from collections.abc import Sequence

from moesplit.net.http2 import frames
from moesplit.net.http2.errors import ProtocolError

PRIORITY_BYTES = 5
SETTING_BYTES = 6

_OF_THE_CONNECTION = (frames.SETTINGS, frames.PING, frames.GOAWAY)
_OF_A_STREAM = (frames.HEADERS, frames.PRIORITY, frames.RST_STREAM, frames.CONTINUATION)
_LENGTHS = {
    frames.PRIORITY: PRIORITY_BYTES,
    frames.RST_STREAM: 4,
    frames.PING: 8,
    frames.WINDOW_UPDATE: 4,
}

_NAME = re.compile(r":?[!-9;-@\[-~]+")  # visible ASCII, without capitals or a further colon
_VALUE = re.compile(r"(?![ \t])[^\0\r\n]*(?<![ \t])")
_OF_HTTP_1 = ("connection", "keep-alive", "proxy-connection", "transfer-encoding", "upgrade")

# The pseudo-headers that each kind of list must have.
REQUEST = frozenset((":method", ":scheme", ":path"))
RESPONSE = frozenset((":status",))
TRAILERS: frozenset[str] = frozenset()


def _has_right_length(kind: int, flags: int, length: int) -> bool:
    if kind == frames.SETTINGS:
        return length == 0 if flags & frames.ACK else length % SETTING_BYTES == 0
    if kind == frames.GOAWAY:
        return length >= 8
    if kind == frames.HEADERS and flags & frames.HAS_PRIORITY:
        return length >= PRIORITY_BYTES
    return length == _LENGTHS.get(kind, length)


def check_frame(kind: int, flags: int, stream_id: int, length: int) -> None:
    if kind == frames.PUSH_PROMISE:
        raise ProtocolError("push is not enabled")
    if kind in (_OF_THE_CONNECTION if stream_id else _OF_A_STREAM):
        raise ProtocolError(f"a frame of type {kind} came on stream {stream_id}")
    if not _has_right_length(kind, flags, length):
        raise ProtocolError(f"a frame of type {kind} has {length} bytes", frames.FRAME_SIZE_ERROR)


def check_setting(key: int, value: int, from_server: bool) -> None:
    if key == frames.ENABLE_PUSH and value > (0 if from_server else 1):
        raise ProtocolError(f"push cannot be set to {value}")
    if key == frames.MAX_FRAME_SIZE and not 1 << 14 <= value < 1 << 24:
        raise ProtocolError(f"frames cannot be limited to {value} bytes")
    if key == frames.INITIAL_WINDOW_SIZE:
        checked_window(value)


def checked_window(size: int) -> int:
    if size > frames.MAX_WINDOW:
        raise ProtocolError(f"a window cannot have {size} bytes", frames.FLOW_CONTROL_ERROR)
    return size


def is_well_formed(headers: Sequence[tuple[str, str]], required: frozenset[str]) -> bool:
    """`required` is REQUEST, RESPONSE or TRAILERS."""
    pseudo = [(name, value) for name, value in headers if name.startswith(":")]
    names = {name for name, _ in pseudo}
    allowed = required | {":authority"} if required == REQUEST else required
    return (
        pseudo == list(headers[: len(pseudo)])
        and len(names) == len(pseudo)
        and required <= names <= allowed
        and all(value for name, value in pseudo if name in required)
        and all(_NAME.fullmatch(name) and _VALUE.fullmatch(value) for name, value in headers)
        and not any(name in _OF_HTTP_1 for name, _ in headers)
        and all(value.lower() == "trailers" for name, value in headers if name == "te")
    )
