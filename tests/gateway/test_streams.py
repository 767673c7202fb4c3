"""Streams that fall silent, or lose one of their ends."""

import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import httpx
import openai
import pytest

from tests.support.gateway.rest import MESSAGES, connect
from tests.support.gateway.scripted import scripted


@pytest.fixture
def endless(services):
    """An attention service that accepts every request, says one word, and never finishes."""
    with scripted(services, ["well"], finishes=False) as service:
        service.gateway = services.gateway(service.address)
        yield service


def test_a_silent_stream_gets_keep_alives_in_each_dialect(endless):
    def events(route):
        body, seen = {"prompt": "a", "input": "a", "messages": MESSAGES[1:], "stream": True}, []
        with httpx.stream(
            "POST", f"{endless.gateway.address}/v1/{route}", json=body, trust_env=False, timeout=30
        ) as r:
            for line in filter(lambda line: line.startswith("data: "), r.iter_lines()):
                if any("well" in earlier for earlier in seen):
                    return json.loads(line[6:])
                seen.append(line)
        return None

    with ThreadPoolExecutor(4) as pool:
        chat, raw, responses, messages = pool.map(
            events, ["chat/completions", "completions", "responses", "messages"]
        )

    assert (chat["choices"][0]["delta"], raw["choices"][0]["text"]) == ({}, "")
    assert (responses["type"], messages) == ("response.in_progress", {"type": "ping"})


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels_its_request(stream, endless):
    url, body = urlsplit(endless.gateway.address), json.dumps({"prompt": "a", "stream": stream})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: {url.netloc}\r\n"
    head += f"Content-Length: {len(body)}\r\n\r\n"

    with socket.create_connection((url.hostname, url.port)) as connection:
        connection.sendall((head + body).encode())
        assert endless.started.wait(30)
        assert not endless.cancelled.wait(0.2)

    assert endless.cancelled.wait(30)


@pytest.mark.parametrize("lost", ["attention", "gateway"])
def test_a_service_that_stops_mid_stream_gives_an_error_event(lost, endless):
    chunks = connect(endless.gateway.address).completions.create(
        model="any", prompt="a", stream=True
    )
    assert next(chunks).choices[0].text == "well"

    if lost == "attention":
        endless.server.stop(0)
    else:
        endless.gateway.process.send_signal(signal.SIGINT)

    cause = "was lost" if lost == "attention" else "the gateway is stopping"
    with pytest.raises(openai.APIError, match=cause):
        next(chunks)
