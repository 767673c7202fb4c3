"""Requests of every kind. Each function returns what it got, or raises Refused or Cut."""

import json
from contextlib import contextmanager, suppress

import httpx

from moesplit import InferenceClient, Unavailable
from moesplit.net.address import Address
from tests.support.gateway.rest import head_for, raw_connection
from tests.support.generating import complete

VARIANTS = 12
_SCHEMA = {"type": "array", "items": {"enum": ["cat", "mat", 7]}, "minItems": 3, "maxItems": 6}


class Refused(Exception):
    """With a documented error, which says that a service is away."""


class Cut(Exception):
    """The connection to the gateway has failed."""


def _text(variant):
    return f"{variant} the cat sat " * (1 + 3 * variant)


def _options(variant):
    return {"seed": variant, "max_tokens": 10 + 5 * variant, "ignore_eos": True}


def _chat(variant):
    return {"messages": [{"role": "user", "content": _text(variant)}], **_options(variant)}


class Client:
    def __init__(self):
        self._http = httpx.Client(trust_env=False, timeout=120)

    def close(self):
        self._http.close()

    def completion(self, url, variant):
        body = {"prompt": _text(variant), "n": 1 + variant % 3, "logprobs": 1, **_options(variant)}
        return self._whole(url, "/v1/completions", body)["choices"]

    def stream(self, url, variant):
        with self._posted(url, "/v1/chat/completions", _chat(variant) | {"stream": True}) as reply:
            lines = [line[6:] for line in reply.iter_lines() if line.startswith("data: ")]
        assert lines.pop() == "[DONE]"
        events = list(map(json.loads, lines))
        if "error" in events[-1]:
            assert events[-1]["error"]["type"] == "server_error"
            raise Refused(events[-1]["error"]["message"])
        return "".join(event["choices"][0]["delta"].get("content", "") for event in events)

    def constrained(self, url, variant):
        wanted = {
            "type": "json_schema",
            "json_schema": {"schema": _SCHEMA | {"title": f"{variant}"}},
        }
        body = _chat(variant) | {"response_format": wanted}
        return self._whole(url, "/v1/chat/completions", body)["choices"]

    def large(self, url, variant):
        body = _chat(variant) | {"metadata": {"padding": "a" * (2 << 20)}}
        return self._whole(url, "/v1/messages", body)["content"]

    def tokenize(self, url, variant):
        return self._whole(url, "/tokenize", {"prompt": _text(variant) * 200})["tokens"]

    def bad_body(self, url, variant):
        bodies = [b'"' + b"\\" * (3 << 20), b"[" * 200_000, b"\xff", b'{"prompt": [9999]}']
        bodies.append(json.dumps({"prompt": ["the cat " * 9000] * 20}).encode())
        with self._posted(url, "/v1/completions", bodies[variant % len(bodies)]) as reply:
            return reply.status_code, json.loads(reply.read())["error"]["message"]

    def hang_up(self, url, variant):
        body = json.dumps({"prompt": "a", "max_tokens": 900, "stream": variant % 2 == 0}).encode()
        whole = head_for("/v1/completions", len(body)) + body
        sent = whole[: len(whole) * (1 + variant) // 6]
        with suppress(OSError), raw_connection(url, sent) as connection:
            connection.settimeout(0.02)
            connection.recv(100)

    def _whole(self, url, route, body):
        with self._posted(url, route, body) as reply:
            assert reply.status_code == 200, reply.read()
            return json.loads(reply.read())

    @contextmanager
    def _posted(self, url, route, body):
        content = body if isinstance(body, bytes) else json.dumps(body)
        try:
            with self._http.stream("POST", url + route, content=content) as reply:
                if reply.status_code == 503:
                    raise Refused(json.loads(reply.read())["error"]["message"])
                yield reply
        except (httpx.NetworkError, httpx.RemoteProtocolError) as error:
            raise Cut(repr(error)) from None


def over_grpc(address, variant):
    try:
        with InferenceClient(address) as client:
            return complete(client, _text(variant), **_options(variant)).tokens
    except Unavailable as error:
        raise Refused(str(error)) from None


def noise(address, data):
    """At a gRPC port."""
    with suppress(OSError), Address.parse(address).connect(1) as connection:
        connection.sendall(data)
