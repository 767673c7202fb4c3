"""The thin end, against grpcio, against the `h2` package, and against itself."""

import socket
import struct
import threading
import time

import grpc
import h2.connection
import h2.events
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moesplit import Security
from moesplit.net import channels
from moesplit.net.connection_limiter import ConnectionLimiter
from moesplit.net.http2 import calls as thin
from moesplit.net.http2 import frames as http2
from moesplit.net.http2.transport import Transport
from tests.support.thin_ends import METHOD, StrictClient, call_to, reverse

# Around the default frame and window, and in all beyond the step in which windows reopen.
SIZES = [0, 1, 16_379, 16_380, 70_000, 3 << 20, 9 << 20, 9 << 20, 5]


# For tests that run once more over TLS.
also_tls = pytest.mark.parametrize(
    ("address", "security"), [("tcp", False), ("unix", False), ("tcp", True)], indirect=True
)


def channel_to(address, security=None):
    return channels.channel(address, security or Security())


@pytest.mark.parametrize("server", ["thin_server", "grpcio_server"])
@also_tls
def test_the_thin_client_carries_messages_of_every_size(server, address, security, request, rng):
    call = call_to(request.getfixturevalue(server), security)

    for message in map(rng.bytes, SIZES):
        call.send(message)
        assert call.receive() == message[::-1]
    call.close()


@also_tls
def test_grpcio_can_make_one_call_after_another_to_the_thin_server(thin_server, security, rng):
    messages = [rng.bytes(size) for size in SIZES]

    with channel_to(thin_server, security) as channel:
        for _ in range(2):
            replies = channel.stream_stream(METHOD)(iter(messages), timeout=60)
            assert list(replies) == [message[::-1] for message in messages]
            assert replies.code() == grpc.StatusCode.OK


@also_tls
def test_two_ends_that_both_write_do_not_deadlock(thin_server, security, rng):
    call, messages = call_to(thin_server, security), [rng.bytes(8 << 20) for _ in range(4)]

    for message in messages:
        call.send(message)

    assert [bytes(call.receive()) for _ in messages] == [message[::-1] for message in messages]


def test_windows_reopen_beyond_their_first_size(thin_server):
    call, message = call_to(thin_server), bytes(32 << 20)

    for _ in range(11):  # 352 MiB in all
        call.send(message)
        assert len(call.receive()) == len(message)


def test_windows_reopen_for_small_messages_too(thin_server):
    call, message = call_to(thin_server), bytes(60_000)

    for _ in range(5500):  # 330 MB in all
        call.send(message)
        assert len(call.receive()) == len(message)


def test_messages_need_not_line_up_with_frames(thin_server):
    client = StrictClient(thin_server)
    client.until(h2.events.ResponseReceived)
    data = b"".join(struct.pack(">BI", 0, 2) + message for message in (b"ab", b"cd", b"ef"))

    for frame in (data[:3], data[3:7], data[7:]):
        client.sock.sendall(client.h2.data_to_send())
        time.sleep(0.02)  # so that each frame is read alone
        client.h2.send_data(1, frame)

    replies = [client.until(h2.events.DataReceived).data[5:] for _ in range(3)]
    assert replies == [b"ba", b"dc", b"fe"]


def test_the_thin_client_reads_a_status_from_trailers(grpcio_server):
    call = call_to(grpcio_server)
    call.send(b"fail")

    with pytest.raises(thin.CallError, match="nö such 100%") as caught:
        call.receive()

    assert caught.value.status == grpc.StatusCode.NOT_FOUND.value[0]


@also_tls
def test_an_interrupt_wakes_a_waiting_client(thin_server, security):
    call = call_to(thin_server, security)
    threading.Timer(0.1, call.interrupt).start()

    with pytest.raises(OSError):
        call.receive()


def test_refusals_and_cancellation_leave_the_connection_usable(thin_server):
    silence = threading.Event()
    with channel_to(thin_server) as channel:
        with pytest.raises(grpc.RpcError, match=f"serves only {METHOD}"):
            channel.unary_unary("/test.Echo/Other")(b"", timeout=10)
        with pytest.raises(grpc.RpcError, match="compressed"):
            next(
                channel.stream_stream(METHOD)(
                    iter([bytes(9999)]), compression=grpc.Compression.Gzip
                )
            )
        abandoned = channel.stream_stream(METHOD)(m for m in (b"ab", 0) if m or silence.wait())
        assert next(abandoned) == b"ba"
        abandoned.cancel()

        assert list(channel.stream_stream(METHOD)(iter([b"xy"]), timeout=10)) == [b"yx"]
    silence.set()


def test_a_small_window_padding_split_headers_and_pings_are_obeyed(thin_server, rng):
    client, message = StrictClient(thin_server, filler="\x7e" * 20_000), rng.bytes(3000)
    client.h2.update_settings({http2.INITIAL_WINDOW_SIZE: 100})
    client.until(h2.events.SettingsAcknowledged)
    client.until(h2.events.SettingsAcknowledged)
    framed = struct.pack(">BI", 0, len(message)) + message
    for part in (framed[:2], framed[2:700], framed[700:]):
        client.h2.send_data(1, part, pad_length=9)
    client.h2.end_stream(1)
    client.h2.ping(b"12345678")

    reply = b""
    while len(reply) < len(framed):
        reply += client.until(h2.events.DataReceived).data
        if len(reply) < len(framed):
            client.h2.increment_flow_control_window(100, 1)

    assert reply[5:] == message[::-1]
    assert client.until(h2.events.PingAckReceived).ping_data == b"12345678"
    assert dict(client.until(h2.events.TrailersReceived).headers)[b"grpc-status"] == b"0"


def test_new_settings_are_acknowledged_before_they_are_used(thin_server):
    """grpcio changes its frame size as it goes, and holds a peer to the last one acknowledged."""
    client = StrictClient(thin_server)
    client.until(h2.events.SettingsAcknowledged)
    client.until(h2.events.ResponseReceived)
    client.h2.update_settings({http2.MAX_FRAME_SIZE: 1 << 20})
    client.h2.send_data(1, struct.pack(">BI", 0, 1) + b"x")
    client.sock.sendall(client.h2.data_to_send())

    assert client.sock.recv(9)[3:5] == bytes([http2.SETTINGS, http2.ACK])


@pytest.mark.parametrize(
    ("headers", "data", "status"),
    [
        ({"grpc_timeout": "50m"}, b"", thin.DEADLINE_EXCEEDED),
        ({}, struct.pack(">BI", 0, 2**32 - 1), thin.RESOURCE_EXHAUSTED),
    ],
)
def test_a_deadline_or_an_oversized_message_ends_the_call(headers, data, status, thin_server):
    client = StrictClient(thin_server, **headers)
    client.h2.send_data(1, data)

    trailers = dict(client.until(h2.events.TrailersReceived).headers)

    assert int(trailers[b"grpc-status"]) == status


def test_another_content_type_gets_415(thin_server):
    client = StrictClient(thin_server, content_type="text/html")

    assert dict(client.until(h2.events.ResponseReceived).headers)[b":status"] == b"415"


frames = st.builds(
    lambda kind, flags, stream, payload: (
        struct.pack(">IBI", len(payload) << 8 | kind, flags, stream) + payload
    ),
    st.integers(0, 10),
    st.sampled_from([0, 1, 4, 5, 8, 0x2D]),
    st.integers(0, 3),
    st.binary(max_size=12),
)


def conversation():
    """Something of every kind of frame that a real client sends."""
    client = h2.connection.H2Connection()
    client.initiate_connection()
    headers = {":method": "POST", ":scheme": "http", ":path": METHOD, ":authority": "x"}
    client.send_headers(1, [*headers.items(), ("content-type", "application/grpc")])
    opening = client.data_to_send()
    client.send_data(1, struct.pack(">BI", 0, 4) + b"ab", pad_length=3)
    client.ping(bytes(8))
    client.update_settings({http2.INITIAL_WINDOW_SIZE: 5})
    client.increment_flow_control_window(9, 1)
    client.send_data(1, b"cd" + struct.pack(">BI", 0, 1) + b"e")
    client.send_headers(1, [("x", "y")], end_stream=True)
    return opening, client.data_to_send()


class Trickling(Transport):
    def __init__(self, sock, read_bytes):
        super().__init__(sock, in_python=True)
        self._read_bytes = read_bytes

    def send(self, parts):
        return self.sock.sendmsg(parts)

    def receive(self, into):
        if received := self.sock.recv_into(into[: self._read_bytes]):
            return received
        raise ConnectionError


def fuzz(examples):
    opening, rest = conversation()

    @settings(max_examples=examples)
    @given(
        st.lists(frames | st.binary(max_size=9) | st.just(rest), max_size=8),
        st.lists(st.tuples(st.integers(0, 400), st.integers(0, 255)), max_size=3),
        st.integers(1, 200),
    )
    def test(parts, changes, read_bytes):
        data, (ours, theirs) = bytearray(opening + b"".join(parts)), socket.socketpair()
        for at, byte in changes:
            data[at % len(data)] = byte
        with (
            ours,
            ConnectionLimiter(1, 1 << 22).acquire(lambda: None) as permit,
            pytest.MonkeyPatch.context() as patch,
        ):
            patch.setattr(thin, "Transport", lambda sock: Trickling(sock, read_bytes))
            ours.sendall(data)
            ours.shutdown(socket.SHUT_WR)

            thin.serve_connection(theirs, thin.Service(METHOD, reverse, Security()), permit)

            assert ours.recv(1 << 16)[-17:-12] == bytes([0, 0, 8, http2.GOAWAY, 0])

    return test


test_any_frames_end_in_an_orderly_close = fuzz(500)
test_many_more_frames = pytest.mark.full(fuzz(40_000))
