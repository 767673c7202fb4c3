"""What RFC 9113 asks of the thin end, by its sections."""

import socket
import struct
import threading
from contextlib import closing, suppress

import h2.config
import h2.connection
import h2.events
import hpack
import pytest

from moesplit.net.http2 import frames as f
from moesplit.net.http2.errors import CallError
from tests.support.thin_ends import METHOD, StrictClient, call_to

DATA = 0
REQUEST = [(":method", "POST"), (":scheme", "http"), (":path", METHOD)]
GRPC = [("content-type", "application/grpc")]

pytestmark = pytest.mark.parametrize("address", ["unix"], indirect=True)


def frame(kind, stream=0, payload=b"", flags=0):
    return struct.pack(">IBI", len(payload) << 8 | kind, flags, stream) + payload


def headers(stream, pairs=REQUEST + GRPC, flags=f.END_HEADERS):
    return frame(f.HEADERS, stream, hpack.Encoder().encode([(*p, True) for p in pairs]), flags)


def setting(key, value):
    return frame(f.SETTINGS, 0, struct.pack(">HI", key, value))


def window(stream, increment):
    return frame(f.WINDOW_UPDATE, stream, struct.pack(">I", increment))


def answers(server, sent, greeting=b""):
    """The kind and the error code of each GOAWAY and RST_STREAM."""
    with server.connect(10) as sock:
        sock.sendall(f.PREFACE + (greeting or frame(f.SETTINGS)) + sent)
        sock.shutdown(socket.SHUT_WR)
        data = b"".join(iter(lambda: sock.recv(1 << 16), b""))
    found = []
    while data:
        end = 9 + int.from_bytes(data[:3])
        if data[3] in (f.GOAWAY, f.RST_STREAM):
            found.append((data[3], int.from_bytes(data[end - 4 : end])))
        data = data[end:]
    return found


CONNECTION_ERRORS = {
    "4.3 undecodable headers": (frame(f.HEADERS, 1, b"\xff", f.END_HEADERS), f.COMPRESSION_ERROR),
    "4.3 a frame within headers": (headers(1, flags=0) + frame(f.PING, 0, bytes(8)), 1),
    "5.1 data on an idle stream": (frame(DATA, 1, b"a"), f.PROTOCOL_ERROR),
    "5.1 a reset of an idle stream": (frame(f.RST_STREAM, 1, bytes(4)), f.PROTOCOL_ERROR),
    "5.1 a window for an idle stream": (window(3, 1), f.PROTOCOL_ERROR),
    "5.1.1 an even stream": (headers(2), f.PROTOCOL_ERROR),
    "6.1 data on stream 0": (frame(DATA, 0, b"a"), f.PROTOCOL_ERROR),
    "6.1 too much padding": (headers(1) + frame(DATA, 1, b"\x09a", 8), f.PROTOCOL_ERROR),
    "6.2 headers on stream 0": (headers(0), f.PROTOCOL_ERROR),
    "6.3 a priority on stream 0": (frame(f.PRIORITY, 0, bytes(5)), f.PROTOCOL_ERROR),
    "6.4 a short reset": (headers(1) + frame(f.RST_STREAM, 1, bytes(3)), f.FRAME_SIZE_ERROR),
    "6.5 settings on a stream": (frame(f.SETTINGS, 1), f.PROTOCOL_ERROR),
    "6.5 odd settings": (frame(f.SETTINGS, 0, bytes(5)), f.FRAME_SIZE_ERROR),
    "6.5 a long acknowledgement": (frame(f.SETTINGS, 0, bytes(6), f.ACK), f.FRAME_SIZE_ERROR),
    "6.5.2 push of 2": (setting(f.ENABLE_PUSH, 2), f.PROTOCOL_ERROR),
    "6.5.2 a huge window": (setting(f.INITIAL_WINDOW_SIZE, 1 << 31), f.FLOW_CONTROL_ERROR),
    "6.5.2 tiny frames": (setting(f.MAX_FRAME_SIZE, 100), f.PROTOCOL_ERROR),
    "6.7 a ping on a stream": (frame(f.PING, 1, bytes(8)), f.PROTOCOL_ERROR),
    "6.7 a short ping": (frame(f.PING, 0, bytes(7)), f.FRAME_SIZE_ERROR),
    "6.8 a goaway on a stream": (frame(f.GOAWAY, 1, bytes(8)), f.PROTOCOL_ERROR),
    "6.9 a window of nothing": (window(0, 0), f.PROTOCOL_ERROR),
    "6.9.1 a window that overflows": (window(0, f.MAX_WINDOW), f.FLOW_CONTROL_ERROR),
    "6.10 a stray continuation": (frame(f.CONTINUATION, 1, b"", f.END_HEADERS), 1),
    "8.1 trailers without an end": (headers(1) + headers(1, [("a", "b")]), f.PROTOCOL_ERROR),
    "8.4 a client's push": (frame(f.PUSH_PROMISE, 1, bytes(4), f.END_HEADERS), f.PROTOCOL_ERROR),
}


@pytest.mark.parametrize("case", CONNECTION_ERRORS)
def test_a_breach_ends_the_connection_with_its_code(case, thin_server):
    sent, code = CONNECTION_ERRORS[case]

    assert answers(thin_server, sent)[-1] == (f.GOAWAY, code)


def test_settings_must_come_first(thin_server):
    assert answers(thin_server, b"", frame(f.PING, 0, bytes(8))) == [(f.GOAWAY, f.PROTOCOL_ERROR)]


@pytest.mark.parametrize(
    "pairs",
    [
        REQUEST[:2] + GRPC,
        GRPC + REQUEST,
        REQUEST + REQUEST[:1],
        [*REQUEST, (":status", "200")],
        [*REQUEST, ("Upper", "a")],
        [*REQUEST, ("a", "b\r\nc")],
        [*REQUEST, ("connection", "close")],
        [*REQUEST, ("te", "gzip")],
    ],
)
def test_a_malformed_request_ends_only_its_stream(pairs, thin_server):
    expected = [(f.RST_STREAM, f.PROTOCOL_ERROR), (f.GOAWAY, f.NO_ERROR)]

    assert answers(thin_server, headers(1, pairs)) == expected


def test_what_is_unknown_or_advisory_is_ignored(thin_server):
    sent = frame(0xEE, 5, b"abc") + setting(0xEE, 1) + frame(f.PRIORITY, 7, bytes(5))
    sent += frame(f.PING, 1 << 31, bytes(8), 0xF0) + headers(1)

    assert answers(thin_server, sent) == [(f.GOAWAY, f.NO_ERROR)]


@pytest.mark.parametrize("size", [0, 100])
def test_a_smaller_header_table_is_obeyed(size, thin_server):
    client = StrictClient(thin_server)
    client.until(h2.events.ResponseReceived)
    client.h2.update_settings({f.HEADER_TABLE_SIZE: size})
    for _ in range(2):
        client.until(h2.events.SettingsAcknowledged)

    client.h2.end_stream(1)

    assert dict(client.until(h2.events.TrailersReceived).headers)[b"grpc-status"] == b"0"


@pytest.mark.parametrize(("status", "works"), [("200", True), ("502", False)])
def test_the_client_skips_interim_answers_and_names_a_proxys_error(status, works, address):
    def serve(listener):
        peer = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
        peer.initiate_connection()
        peer.update_settings({f.HEADER_TABLE_SIZE: 0})
        with listener.accept()[0] as sock, suppress(OSError):
            while data := sock.recv(1 << 16):
                if any(isinstance(e, h2.events.RequestReceived) for e in peer.receive_data(data)):
                    peer.send_headers(1, [(":status", "103")])
                    peer.send_headers(1, [(":status", status), *GRPC])
                    peer.send_data(1, b"\0\0\0\0\1a" if works else b"<html>")
                sock.sendall(peer.data_to_send())

    with address.listen() as listener:
        threading.Thread(target=serve, args=[listener], daemon=True).start()
        with closing(call_to(address)) as call:
            if works:
                assert call.receive() == b"a"
            else:
                with pytest.raises(CallError, match="HTTP status 502"):
                    call.receive()
