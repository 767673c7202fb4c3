"""32 streams through the gateway against the same through Generate, and /health meanwhile."""

import argparse
import json
import selectors
import socket
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.support.services import serving, summary
from moesplit.bench.cases import FLAT_TEMPERATURE
from moesplit.client import InferenceClient
from moesplit.net.address import Address
from moesplit.v1 import inference_pb2 as pb

_STREAMS, _TOKENS = 32, 32
_MESSAGES = [{"role": "user", "content": "Go on."}]


def _post(address: Address, path: str, body: object) -> socket.socket:
    """A bare socket, since a client library on the same cores would cost more than the gateway."""
    data, connection = json.dumps(body).encode(), address.connect(5)
    head = f"POST {path} HTTP/1.1\r\nHost: {address}\r\nConnection: close\r\n"
    connection.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
    return connection


def _through_gateway(address: Address) -> None:
    body = {"messages": _MESSAGES, "max_tokens": _TOKENS, "temperature": FLAT_TEMPERATURE}
    body |= {"ignore_eos": True, "stream": True}
    with selectors.DefaultSelector() as streams:
        for _ in range(_STREAMS):
            streams.register(
                _post(address, "/v1/chat/completions", body), selectors.EVENT_READ, bytearray()
            )
        while streams.get_map():
            for key, _ in streams.select():
                assert isinstance(key.fileobj, socket.socket)
                key.data.extend(data := key.fileobj.recv(1 << 16))
                if not data:
                    assert b'"finish_reason":"length"' in key.data
                    streams.unregister(key.fileobj)
                    key.fileobj.close()


def _call_each(client: InferenceClient, ids: list[int]) -> None:
    def call(_: int) -> None:
        list(
            client.generate(ids, max_tokens=_TOKENS, temperature=FLAT_TEMPERATURE, ignore_eos=True)
        )

    with ThreadPoolExecutor(_STREAMS) as pool:
        list(pool.map(call, range(_STREAMS)))


def _call_once(client: InferenceClient, ids: list[int]) -> None:
    prompt, sampling = (
        [pb.Piece(ids=pb.TokenIds(ids=ids))],
        pb.Sampling(temperature=FLAT_TEMPERATURE),
    )
    request = pb.GenerateRequest(
        prompt=prompt, sampling=sampling, max_tokens=_TOKENS, ignore_eos=True
    )
    list(client.generate_many([request] * _STREAMS))


def _ask(address: Address, path: str, body: object = None) -> bytes:
    with closing(HTTPConnection(address.host, address.port)) as connection:
        connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
        response = connection.getresponse()
        assert response.status == 200
        return response.read()


def _health_ms(address: Address, client: InferenceClient) -> list[float]:
    with ThreadPoolExecutor(2) as pool:
        loads: list[Future[Any]] = [
            pool.submit(_through_gateway, address),
            pool.submit(lambda: list(client.generate(list(range(100, 2100)), max_tokens=1))),
        ]
        times = []
        while not all(load.done() for load in loads):
            start = time.perf_counter()
            _ask(address, "/health")
            times.append((time.perf_counter() - start) * 1e3)
            time.sleep(0.05)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--rounds", type=int, default=11)
    arguments = parser.parse_args()
    with serving(arguments.model) as server:
        client = server.client
        ids = json.loads(_ask(server.http, "/tokenize", {"messages": _MESSAGES}))["tokens"]
        ways = {
            "Generate": lambda: _call_each(client, ids),
            "GenerateMany": lambda: _call_once(client, ids),
            "the gateway": lambda: _through_gateway(server.http),
        }
        _call_once(client, ids)
        speeds: dict[str, list[float]] = {name: [] for name in ways}
        for turn in range(arguments.rounds):
            for name in list(ways)[:: 1 if turn % 2 else -1]:
                start = time.perf_counter()
                ways[name]()
                speeds[name].append(_STREAMS * _TOKENS / (time.perf_counter() - start))
        for name, values in speeds.items():
            share = median(values) / median(speeds["Generate"])
            print(f"{summary(values)} tokens/s through {name}, {share:.3f}x")
        print(summary(_health_ms(server.http, client)), "ms for /health under load")


if __name__ == "__main__":
    main()
