"""HTTP clients that stall, and a gateway that is told to stop."""

import json
import signal
import time
from contextlib import ExitStack

import httpx
import openai
import pytest

from tests.support.gateway.rest import connect, head_for, post, raw_connection, read_to_end
from tests.support.gateway.scripted import scripted
from tests.support.services import Services, health, patched, wait_until

BODY = {"prompt": "a"}
ROUTE = "/v1/completions"


@pytest.fixture(scope="module")
def strict():
    """The URL of a gateway with small limits."""
    limits = patched(
        "from gateway import main as gateway",
        "from gateway.rest import bodies, connections",
        "connections.HEADER_S = connections.KEEP_ALIVE_S = bodies.SILENCE_S = 1",
        "bodies.UPLOAD_S = 2",
        "bodies._HELD._max_bytes = 1 << 20",
        "gateway.connection_limit = lambda: 16",
    )
    with Services() as services, scripted(services, ["well"]) as service:
        yield services.gateway(service.address, wrapper=limits).address


def test_silent_and_half_sent_requests_have_deadlines(strict):
    whole = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
    sent = [b"", whole[:20], whole + whole[:20], head_for(ROUTE, 100) + b"{"]

    connections = [raw_connection(strict, each) for each in sent]

    silent, half, second, stalled = map(read_to_end, connections)
    assert silent == half == b""
    assert second.count(b"HTTP/1.1 ") == 1
    assert stalled.startswith(b"HTTP/1.1 408")
    assert b"the body is not whole" in stalled


def test_an_upload_may_be_slow_but_not_endless(strict):
    body = json.dumps(BODY).encode()
    slow = raw_connection(strict, head_for(ROUTE, len(body)))
    endless = raw_connection(strict, head_for(ROUTE, 1000))

    for part in (body[:4], body[4:8], body[8:], b""):
        time.sleep(0.45)
        slow.sendall(part)
        endless.sendall(b" ")

    with slow:
        assert slow.recv(100).startswith(b"HTTP/1.1 200")
    endless.settimeout(0.9)  # less than its pause may be
    assert read_to_end(endless).startswith(b"HTTP/1.1 408")


def test_endless_headers_are_refused(strict):
    connection = raw_connection(strict, b"GET / HTTP/1.1\r\nX: " + b"a" * 70_000)

    assert b"at most 64 KiB" in read_to_end(connection)


def test_a_stalled_upload_gives_way_when_memory_is_short(strict):
    stalled = raw_connection(strict, head_for(ROUTE, 1 << 20) + bytes(700_000))
    time.sleep(0.2)

    assert post(strict, ROUTE, BODY | {"unknown": "a" * 700_000}).status_code == 200

    assert read_to_end(stalled).startswith(b"HTTP/1.1 429")


def test_idle_connections_keep_nobody_out_and_go_before_an_upload(strict):
    body = json.dumps(BODY).encode()
    with ExitStack() as cleanup:
        uploading = cleanup.enter_context(raw_connection(strict, head_for(ROUTE, len(body))))
        time.sleep(0.1)
        idle = [cleanup.enter_context(raw_connection(strict)) for _ in range(40)]

        idle[0].settimeout(0.5)  # less than its own deadline
        assert read_to_end(idle[0]) == b""
        uploading.sendall(body)
        assert uploading.recv(100).startswith(b"HTTP/1.1 200")
        assert health(strict) == 200


def test_a_gateway_drains_on_sigterm_and_ignores_sighup(server, services):
    gateway = services.gateway(server.grpc)
    [attention] = server.process.descendants("attention")
    options = {"model": "", "prompt": "a", "max_tokens": 900, "extra_body": {"ignore_eos": True}}
    gateway.process.send_signal(signal.SIGHUP)
    chunks = connect(gateway.address).completions.create(stream=True, **options)

    attention.suspend()
    try:
        gateway.process.terminate()
        wait_until(lambda: post(gateway.address, "/detokenize", b"").status_code == 503)
        refusal = httpx.get(f"{gateway.address}/health", trust_env=False)
    finally:
        attention.resume()

    assert (refusal.status_code, refusal.json()["error"]["message"]) == (
        503,
        "the gateway is stopping",
    )
    assert list(chunks)[-1].choices[0].finish_reason == "length"
    assert gateway.process.wait(20) == 0


def test_after_the_drain_wait_streams_are_told_who_stopped(services):
    with scripted(services, ["well"], finishes=False) as service:
        gateway = services.gateway(service.address, "--drain-wait", 0.3)
        chunks = connect(gateway.address).completions.create(model="", prompt="a", stream=True)
        stalled = raw_connection(gateway.address, head_for(ROUTE, 100))
        assert health(gateway.address) == 200

        gateway.process.terminate()

        with pytest.raises(openai.APIError, match="the gateway is stopping"):
            list(chunks)
        assert gateway.process.wait(20) == 0
        stalled.close()
