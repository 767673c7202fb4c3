"""TLS, the token, and peers that only take up room."""

import resource
import socket
import struct
import threading
from contextlib import ExitStack, suppress

import grpc
import httpx
import numpy as np
import psutil
import pytest

from expert_service.server import GRPCIO_SLOW_CALLS, THIN_CONNECTIONS
from moesplit import (
    ExpertClient,
    InferenceClient,
    MoesplitError,
    Security,
    Unauthenticated,
    Unavailable,
)
from moesplit.net import admission
from moesplit.net.address import Address
from moesplit.net.connection_limiter import ConnectionLimiter, Priority
from moesplit.net.grpc_server import Server
from moesplit.net.http2.calls import ThinCall
from moesplit.wire import exchange
from tests.support.certificates import Certificates, flags_of
from tests.support.fleets import NATIVE, PROMPT, Work, connected
from tests.support.generating import complete
from tests.support.services import Services, health, run, wait_until

REQUEST = 0, np.ones((1, 96)), [[0]], [[1]]


def thin_address(node, security=None):
    with ExpertClient(node.address, security=security) as client:
        return Address.parse(client.describe().stream_address)


@pytest.fixture(scope="module")
def guarded(tiny, certificates):
    """All three services, with mutual TLS and a token."""
    security = certificates.mutual(token="open sesame")
    with Services() as services:
        node = services.expert(
            tiny.gguf, *flags_of(security), "--metrics-listen", ":0", listen=":0"
        )
        attention = services.attention(
            tiny.gguf, [node], *NATIVE, *flags_of(security), listen=":0", security=security
        )
        client_flags = [flag for flag in flags_of(security) if "client-ca" not in flag]
        yield security, node, attention, services.gateway(attention.address, *client_flags)


def test_those_with_the_credentials_get_the_same_answers_by_the_thin_port(guarded, server):
    security, node, attention, gateway = guarded

    with InferenceClient(attention.address, security=security) as client:
        assert (
            complete(client, PROMPT, max_tokens=9).tokens
            == complete(server.client, PROMPT, max_tokens=9).tokens
        )
    reply = httpx.post(f"{gateway.address}/v1/completions", json={"prompt": "the"}, trust_env=False)

    assert reply.status_code == 200 and health(node.probes) == 200  # which needs none
    assert "slower round trip" not in attention.log
    assert "sesame" not in node.log + attention.log + gateway.log + repr(security)


@pytest.mark.parametrize(
    "flaw",
    [
        "no token",
        "wrong token",
        "plain",
        "no certificate",
        "foreign certificate",
        "foreign authority",
        "wrong name",
    ],
)
def test_every_port_turns_away_a_flawed_client(flaw, guarded, certificates, tmp_path):
    good, node, attention, _ = guarded
    foreign = Certificates(tmp_path, "127.0.0.1")
    no_certificate = dict.fromkeys(["tls_cert", "tls_key", "tls_client_ca"])
    changes = {
        "no token": {"token": None},
        "wrong token": {"token": "open sesam"},
        "plain": no_certificate | {"tls_ca": None},
        "no certificate": no_certificate,
        "foreign certificate": {"tls_cert": foreign.cert, "tls_key": foreign.key},
        "foreign authority": {"tls_ca": foreign.ca},
        "wrong name": {"tls_name": "other.test"},
    }[flaw]
    security = certificates.mutual(**{"token": good.token} | changes)
    error = (
        pytest.raises(Unauthenticated, match="--token")
        if "token" in flaw
        else pytest.raises(Unavailable, match="TLS")
    )

    with error, ExpertClient(node.address, security=security) as client:
        client.describe()
    with error, InferenceClient(attention.address, security=security) as client:
        complete(client, PROMPT)
    with pytest.raises(OSError):
        call = ThinCall(thin_address(node, good), exchange.METHOD, 10, "", security)
        call.send(b"")
        call.receive()


def test_a_name_that_resolves_to_a_node_is_what_its_certificate_must_have(
    services, tiny, tmp_path, monkeypatch, caplog
):
    security, look_up = Certificates(tmp_path, "experts.test").mutual(), socket.getaddrinfo
    port = Address.parse(services.expert(tiny.gguf, *flags_of(security), listen=":0").address).port
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *a, **k: look_up("127.0.0.1", *a, **k))

    with connected(tiny.gguf, [f"experts.test:{port}"], security) as fleet:
        assert not fleet.problem() and "slower round trip" not in caplog.text


def test_an_attention_service_with_the_wrong_token_says_so(services, tiny):
    node = services.expert(tiny.gguf, "--token", "right")

    result = run(
        "attention",
        tiny.gguf,
        "--listen",
        ":0",
        "--experts",
        node.address,
        *NATIVE,
        MOESPLIT_TOKEN="wrong",
    )

    assert result.returncode == 1 and "give both ends the same --token" in result.stderr


def test_serve_guards_its_grpc_port_and_still_reaches_it(services, tiny, certificates):
    security = certificates.mutual(token="t", tls_name="experts.test")
    serve, address = services.serve(tiny.gguf, *NATIVE, *flags_of(security))

    with (
        InferenceClient(address) as stranger,
        InferenceClient(address, security=security) as friend,
    ):
        assert friend.is_serving() and not stranger.is_serving()
    assert health(serve.address) == 200


def test_files_that_tls_cannot_use_are_named(certificates, tmp_path):
    with pytest.raises(MoesplitError, match=r"cannot use .*cert\.pem with the key .*mismatch"):
        certificates.mutual(tls_key=Certificates(tmp_path, "x").key)
    with pytest.raises(MoesplitError, match="cannot read /no/such: No such file"):
        Security(tls_ca="/no/such")


def test_listening_beyond_loopback_without_a_guard_is_warned_of(certificates, caplog):
    for host in ("127.0.0.1", "::1", "localhost"):
        Security().warn_if_open(Address(host, 1))
    certificates.mutual().warn_if_open(Address("0.0.0.0", 1))
    assert not caplog.text

    Security(token="t").warn_if_open(Address("0.0.0.0", 1))
    assert "can be read" in caplog.text and "anyone" not in caplog.text
    Security().warn_if_open(Address("node-a", 1))
    assert "anyone who reaches it" in caplog.text


def test_the_lowest_priority_and_longest_idle_are_evicted_first():
    limiter, ejected = ConnectionLimiter(3, 300_000), []
    worker, idler, stranger = (
        limiter.acquire(lambda name=name: ejected.append(name)) for name in "wis"
    )
    worker.touch()
    idler.touch(Priority.AUTHENTICATED)
    worker.charge(200_000)

    newcomer = limiter.acquire(lambda: ejected.append("n"))
    with pytest.raises(ConnectionAbortedError):
        idler.charge(200_000)
    newcomer.touch()
    newcomer.charge(200_000)

    assert ejected == ["s", "i", "w"] and stranger.priority == Priority.CONNECTED


def test_floods_of_idle_and_slow_peers_stall_nobody_and_cost_bounded_memory(services, tiny, rng):
    node = services.expert(tiny.gguf, "--metrics-listen", ":0", listen=":0")
    thin, process, release = thin_address(node), psutil.Process(node.process.pid), threading.Event()

    def silence(*messages):
        yield from messages
        release.wait()

    with connected(tiny.gguf, [node]) as fleet, ExitStack() as held:
        work, before = Work(fleet, rng), process.memory_info().rss
        held.callback(release.set)
        for port in (
            thin,
            Address.parse(node.address),
            Address.parse(node.probes.removeprefix("http://")),
        ):
            for _ in range(THIN_CONNECTIONS + 30):
                held.enter_context(port.connect(10))
        for _ in range(60):  # 7 of the 8 MiB that each announces
            call = ThinCall(thin, exchange.METHOD, 10, "", Security())
            held.callback(call.close)
            with suppress(OSError):
                call.connection.queue_frame(0, 0, 1, struct.pack(">BI", 0, 8 << 20))
                for _ in range(7):
                    call.connection.queue_frame(0, 0, 1, bytes(1 << 20))
                call.connection.flush()
        channel = held.enter_context(grpc.insecure_channel(node.address))
        calls = [
            channel.stream_stream(f"/{method}")(silence(*messages))
            for method, messages in [
                ("moesplit.v1.Experts/Describe", []),
                ("moesplit.v1.Experts/Exchange", [b""]),
                ("grpc.health.v1.Health/Watch", [b""]),
            ]
            for _ in range(64)
        ]
        for call in calls[64:]:  # a status waits behind an unread message
            with suppress(grpc.RpcError):
                next(call)
        wait_until(lambda: sum(call.done() for call in calls) >= len(calls) // 2)

        work.check()
        with ExpertClient(node.address) as newcomer:
            assert newcomer.exchange(*REQUEST).any()
        assert (
            fleet.nodes[0].losses == 0 and node.metrics()["moesplit_expert_streams_ejected_total"]
        )
        assert process.memory_info().rss - before < 120 << 20  # of the 420 MiB that were sent


@pytest.fixture
def unfinished():
    """Requests that never come, which is all that a server sees of one that lacks its last byte."""
    release = threading.Event()
    yield iter(lambda: release.wait() and None, None)
    release.set()


@pytest.mark.parametrize(
    ("method", "most"), [("Exchange", (128 << 20) // (8 << 20)), ("Prepare", GRPCIO_SLOW_CALLS)]
)
def test_few_calls_may_hold_an_unfinished_message(method, most, unfinished, fleet_for, tiny):
    with grpc.insecure_channel(str(fleet_for(tiny.gguf).nodes[0].address)) as channel:
        start = channel.stream_stream(f"/moesplit.v1.Experts/{method}")
        calls = [start(unfinished) for _ in range(24)]

        wait_until(lambda: sum(not call.done() for call in calls) <= most, timeout_s=8)


@pytest.fixture
def bare_server():
    address = Address("127.0.0.1").claim()
    with Server([address], "test", Security(), 1, 1024).running():
        yield address


def test_a_request_that_never_ends_has_a_deadline(bare_server, unfinished, monkeypatch):
    monkeypatch.setattr(admission, "REQUEST_TIMEOUT_S", 0)

    with grpc.insecure_channel(str(bare_server)) as channel:
        call = channel.stream_stream("/grpc.health.v1.Health/Check")(unfinished, timeout=20)

        assert call.code() == grpc.StatusCode.CANCELLED


@pytest.mark.full
def test_connections_that_only_greet_lock_nobody_out_and_are_closed(services, tiny):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < hard < 4096:
        pytest.skip("needs 4,096 descriptors")
    node, settings, acknowledgement = services.expert(tiny.gguf, listen=":0"), 0x400, 0x401
    greeting = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
    greeting += struct.pack(">3xHI3xHI", settings, 0, acknowledgement, 0)

    with ExitStack() as held:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))
        held.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        idlers = []
        for _ in range(1050):
            idlers.append(held.enter_context(Address.parse(node.address).connect(20)))
            idlers[-1].sendall(greeting)
            assert idlers[-1].recv(1)  # a connection that is turned away gets no settings

        with ExpertClient(node.address) as newcomer:
            assert newcomer.exchange(*REQUEST).any()
        while idlers[0].recv(4096):
            pass


@pytest.mark.parametrize("thin", [False, True])
def test_a_message_far_beyond_any_valid_one_ends_its_call(thin, fleet_for, tiny):
    node = fleet_for(tiny.gguf).nodes[0]
    address = node.description.stream_address if thin else str(node.address)

    with grpc.insecure_channel(address) as channel, pytest.raises(grpc.RpcError) as caught:
        next(channel.stream_stream(exchange.METHOD)(iter([bytes(9 << 20)]), timeout=30))

    assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
