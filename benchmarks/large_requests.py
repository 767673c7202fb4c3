"""What the largest requests cost: the memory that they take, and how long others wait."""

import argparse
import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from statistics import median

import psutil

from benchmarks.accuracy import PROSE
from benchmarks.support.services import serving, status_mb

_CHAT = "/v1/chat/completions"
_RAW = "/v1/completions"
_TURN = {"role": "user", "content": "the cat sat"}
_MB = 10**6


@dataclass(frozen=True, slots=True)
class Case:
    name: str
    route: str
    body: Callable[[], object]
    at_once: int = 1


def _prose(size: int) -> str:
    return (PROSE * (size // len(PROSE) + 1))[:size]


def _chat(content: object, **rest: object) -> object:
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 1, **rest}


def _with_image(size: int) -> object:
    turns = [
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "A" * size}}]},
        {"role": "assistant", "content": "A cat."},
    ]
    return {"messages": [*turns, {"role": "user", "content": "Thanks"}], "max_tokens": 1}


CASES = (
    Case("An image", _CHAT, lambda: _with_image(30 * _MB)),
    Case("Text, with an emoji", _CHAT, lambda: _chat(_prose(29 * _MB) + "🙂")),
    Case("Text just within its limit", _CHAT, lambda: _chat(_prose(4 * _MB) + "🙂")),
    Case("Starts of control tokens", _CHAT, lambda: _chat("<|" * (2 * _MB))),
    Case("An unclosed string of backslashes", _CHAT, lambda: b'"' + b"\\" * (30 * _MB)),
    Case("Halves of characters", _CHAT, lambda: _chat("\ud83d" * (5 * _MB))),
    Case("600,000 content parts", _CHAT, lambda: _chat([{"type": "text", "text": "a"}] * 600_000)),
    Case("130,000 content parts", _CHAT, lambda: _chat([{"type": "text", "text": "a"}] * 130_000)),
    Case("16,000 messages, 16 at once", _CHAT, lambda: {"messages": [_TURN] * 16_000}, 16),
    Case("2,000,000 token ids", _RAW, lambda: {"prompt": [1000] * 2_000_000}),
    Case("60 prompts of 500 KB", _RAW, lambda: {"prompt": [_prose(500_000)] * 60}),
    Case("`/tokenize`", "/tokenize", lambda: {"prompt": _prose(4 * _MB)}),
    Case("`/tokenize` of Russian", "/tokenize", lambda: {"prompt": "привет мир " * 200_000}),
    Case("`/tokenize`, four at once", "/tokenize", lambda: {"prompt": _prose(4 * _MB)}, 4),
    Case(
        "`/tokenize` of one word, four at once", "/tokenize", lambda: {"prompt": "a" * 4 * _MB}, 4
    ),
)


def _ask(address: str, route: str, body: bytes | None = None) -> int:
    with closing(HTTPConnection(address, timeout=120)) as connection:
        connection.request("POST" if body else "GET", route, body)
        response = connection.getresponse()
        response.read()
        return response.status


def _seconds(address: str, route: str, body: bytes | None = None) -> float:
    started_at = time.perf_counter()
    assert _ask(address, route, body) == 200
    return time.perf_counter() - started_at


def _measure(model: str, case: Case) -> tuple[int, int, list[float]]:
    """On new processes, which have freed nothing that they could use again."""
    value = case.body()
    body = value if isinstance(value, bytes) else json.dumps(value).encode()
    small = json.dumps({"prompt": "a", "max_tokens": 1}).encode()
    with serving(model, "--context", "4096") as server, ThreadPoolExecutor(case.at_once) as pool:
        address = str(server.http)
        _seconds(address, _CHAT, json.dumps(_with_image(2 * _MB)).encode())  # starts the helpers
        children = psutil.Process(server.pid).children(recursive=True)
        [gateway] = (child.pid for child in children if "gateway" in child.cmdline())
        for child in children:
            Path(f"/proc/{child.pid}/clear_refs").write_text("5")  # resets the peak
        before_mb = {child.pid: status_mb(child.pid, "VmRSS") for child in children}

        started_at = time.perf_counter()
        futures = [pool.submit(_ask, address, case.route, body) for _ in range(case.at_once)]
        pause_s = 0.0
        while not all(future.done() for future in futures):
            pause_s = max(pause_s, _seconds(address, "/v1/models"))
            time.sleep(0.005)
        seconds = time.perf_counter() - started_at
        next_s = _seconds(address, _RAW, small)
        grown_mb = {pid: status_mb(pid, "VmHWM") - before for pid, before in before_mb.items()}
    figures = [seconds, grown_mb[gateway], sum(grown_mb.values()), 1e3 * pause_s, 1e3 * next_s]
    return len(body) * case.at_once, futures[0].result(), figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="the cases whose names have this")
    arguments = parser.parse_args()
    print("|Request|MB|Status|Seconds|MB in the gateway|MB in all|Pause, ms|Next token, ms|")
    for case in (case for case in CASES if arguments.only in case.name):
        rounds = [_measure(arguments.model, case) for _ in range(arguments.rounds)]
        size, status, _ = rounds[0]
        seconds, *others = map(median, zip(*(figures for *_, figures in rounds), strict=True))
        cells = case.name, round(size / _MB), status, f"{seconds:.1f}", *map(round, others)
        print("", *cells, "", sep="|", flush=True)


if __name__ == "__main__":
    main()
