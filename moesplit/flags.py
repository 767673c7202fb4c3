"""Every command's flags. Each can also be given as a MOESPLIT_* variable."""

import argparse
import math
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moesplit.address import LOOPBACK, Address
from moesplit.errors import MoesplitError
from moesplit.sizes import parse_size

FILE_TYPES = ("Q8_0", "Q4_0", "BF16", "F16", "F32")
LOCAL = "local"  # in `serve --experts`, a node on this machine
BENCH_CASES = ("prefill", "short", "decode", "batch8", "batch32", "long", "deep")


def _whole(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.strip().isdecimal() and low <= int(text) <= high):
            raise MoesplitError(f"{text!r} is not a whole number from {low} to {high}")
        return int(text)

    return parse


def _number(low: float, high: float = math.inf) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with suppress(ValueError):
            if low <= float(text) <= high and math.isfinite(float(text)):
                return float(text)
        upper = "up" if high == math.inf else f"to {high:.10g}"
        raise MoesplitError(f"{text!r} is not a number from {low:g} {upper}")

    return parse


_from_zero, _weight = _number(0), _number(1e-3, 1e6)


def _seconds(text: str) -> float:
    return min(_from_zero(text.strip().removesuffix("s")), 1e6)


def _switch(text: str) -> bool:
    return _one_of("1", "true", "0", "false")(text) in ("1", "true")


def _sized_node(text: str) -> tuple[int, float]:
    memory, colon, weight = text.partition(":")
    return parse_size(memory), _weight(weight) if colon else 1.0


def _sized_nodes(text: str) -> list[tuple[int, float]]:
    """Such as 64G,3x128G:2."""
    nodes = []
    for item in text.split(","):
        count, _, node = item.lower().rpartition("x")
        nodes += [_sized_node(node)] * _whole(1, 256)(count or "1")
    return nodes


def _expert_source(text: str) -> Address | str:
    text = text.strip()
    if text.startswith("@") and len(text) > 1:
        return f"@{Path(text[1:]).expanduser().absolute()}"
    return Address.parse(text)


def _own_source(text: str) -> Address | str:
    return LOCAL if text.strip().lower() == LOCAL else _expert_source(text)


def _not_empty(text: str) -> str:
    """An unset shell variable must not open every interface, or turn the key off."""
    if not text.strip():
        raise MoesplitError("it is empty")
    return text.strip()


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        for choice in choices:
            if choice.lower() == text.strip().lower():
                return choice
        raise MoesplitError(f"{text!r} is not one of {', '.join(choices)}")

    return parse


def _list_of(parse_item: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    def parse(text: str) -> list[Any]:
        items = [parse_item(item) for item in text.split(",") if item.strip()]
        if not items or len(set(items)) < len(items):
            raise MoesplitError(f"{text!r} is empty, or names something twice")
        return items

    return parse


def _layers(text: str) -> range:
    match = re.fullmatch(r"\s*([0-9]{1,6})(?:-([0-9]{1,6}))?\s*", text)
    if not match or not (layers := range(int(match[1]), int(match[2] or match[1]) + 1)):
        raise MoesplitError(f"{text!r} is not a range of layers such as 0-11")
    return layers


@dataclass(frozen=True, slots=True)
class Flag:
    name: str
    metavar: str  # empty for a switch
    parse: Callable[[str], Any]
    help: str
    default: str | None = None
    required: bool = False

    @property
    def key(self) -> str:
        return self.name.replace("-", "_")

    @property
    def variable(self) -> str:
        return f"MOESPLIT_{self.key.upper()}"

    def add_to(self, parser: argparse.ArgumentParser) -> None:
        note = "; required" if self.required else f"; default {self.default}" * bool(self.default)
        kind: dict[str, Any] = (
            {"metavar": self.metavar} if self.metavar else {"action": "store_const", "const": "1"}
        )
        parser.add_argument(f"--{self.name}", help=f"{self.help}{note} [{self.variable}]", **kind)

    def value(self, given: str | None) -> Any:
        """From the command line, else the environment, else the default."""
        source, text = f"--{self.name}", given
        if text is None:
            source, text = self.variable, os.environ.get(self.variable)
            # Kubernetes sets MOESPLIT_PORT=tcp://… wherever a Service is called moesplit.
            if not text or text.startswith("tcp://"):
                text = self.default
        if text is None and self.required:
            raise MoesplitError(f"--{self.name} {self.metavar} is required")
        try:
            return None if text is None else self.parse(text)
        except MoesplitError as error:
            raise MoesplitError(f"{source}: {error}") from None


def to_environment(values: Mapping[str, object]) -> dict[str, str]:
    """The variables that pass parsed values on to another moesplit process."""

    def text(value: object) -> str:
        if isinstance(value, range):
            return f"{value[0]}-{value[-1]}"
        return ",".join(map(str, value)) if isinstance(value, list) else str(value)

    return {f"MOESPLIT_{k.upper()}": text(v) for k, v in values.items() if v is not None}


_PORT, _TOKENS = _whole(0, 65535), _whole(2, 1 << 26)

LISTEN = Flag("listen", "ADDR", Address.parse, "HOST:PORT or unix:PATH for gRPC", required=True)
THREADS = Flag("threads", "N", _whole(1, 1024), "by default one for each usable physical core")
HOST = Flag(
    "host", "HOST", lambda text: _not_empty(text.strip("[] ")), "the address to listen on", LOOPBACK
)
PORT = Flag("port", "PORT", _PORT, "for HTTP; 0 takes a free one", "8000")
GRPC_PORT = Flag("grpc-port", "PORT", _PORT, "for the Inference service", "50051")
API_KEY = Flag("api-key", "KEY", _not_empty, "of the HTTP API; a server takes several, with commas")
ATTENTION = Flag(
    "attention", "ADDR,…", _list_of(Address.parse), "the attention services", required=True
)
_NAMES = _list_of(lambda text: text.strip().rstrip("/").lower())
GATEWAY = (
    Flag("chat-template", "FILE", _not_empty, "Jinja to use instead of the model's own"),
    Flag("cors-origins", "URL,…", _NAMES, "the web pages that may call, or *"),
    Flag("allowed-hosts", "NAME,…", _NAMES, "on loopback, further names in the Host header, or *"),
)
_SOURCES = "addresses, DNS names with a port, or @FILE"
EXPERTS = Flag(
    "experts", "ADDR,…", _list_of(_expert_source), f"the expert nodes: {_SOURCES}", required=True
)
OWN_EXPERTS = Flag(
    "experts",
    "ADDR,…",
    _list_of(_own_source),
    f"running nodes to use instead of a local one: {_SOURCES}; add `{LOCAL}` for both",
)

NODE = (
    Flag("stream-listen", "ADDR", Address.parse, "the fast Exchange port; by default a free one"),
    Flag("name", "NAME", str, "by default the host's name and the port"),
    Flag("numa-node", "N", _whole(0, 1023), "use only this NUMA node's cores and memory"),
)
SHARE = (
    Flag(
        "memory",
        "SIZE",
        parse_size,
        "the node's budget, such as 64G; by default nine tenths of what there is",
    ),
    Flag("weight", "W", _weight, "the node's share of the work, relative to others", "1"),
)
SPREAD = (
    Flag("replicas", "N", _whole(1, 8), "how many nodes keep each expert in memory", "1"),
    Flag(
        "split",
        "HOW",
        _one_of("experts", "width"),
        "give each node some experts, or a strip of the width of all",
    ),
    Flag(
        "wire",
        "FORM",
        _one_of("auto", "exact", "compact"),
        "auto is exact on this host, and compact beyond",
        "auto",
    ),
)
RECOVERY_WAIT = Flag(
    "recovery-wait", "S", _seconds, "seconds that requests wait while some expert has no node", "10"
)
OPERATION = (
    Flag("metrics-listen", "ADDR", Address.parse, "a plain HTTP port for /health and /metrics"),
    Flag("drain-wait", "S", _seconds, "the most seconds from SIGTERM to stopping", "25"),
)
CLIENT_SECURITY = (
    Flag("token", "TOKEN", _not_empty, "the shared secret of every gRPC call"),
    Flag(
        "tls-cert", "FILE", _not_empty, "this process's certificate; with it, gRPC ports speak TLS"
    ),
    Flag("tls-key", "FILE", _not_empty, "that certificate's private key"),
    Flag(
        "tls-ca", "FILE", _not_empty, "connect with TLS, to servers that this authority has signed"
    ),
    Flag(
        "tls-name",
        "NAME",
        _not_empty,
        "the name in servers' certificates, if not the one connected to",
    ),
)
SECURITY = (
    *CLIENT_SECURITY,
    Flag("tls-client-ca", "FILE", _not_empty, "accept only clients that this authority has signed"),
)
KV_TYPE = Flag("kv-type", "TYPE", _one_of("f16", "q8"), "f16, or q8 for half the memory", "f16")
STATE_MEMORY = Flag(
    "state-memory",
    "SIZE",
    parse_size,
    "for a recurrent model's states and snapshots; by default a quarter of what is spare",
)
PLAN = (
    KV_TYPE,
    STATE_MEMORY,
    Flag(
        "nodes",
        "SIZE,…",
        _sized_nodes,
        "nodes to imagine, by memory and weight, such as 64G,3x128G:2",
    ),
    Flag(
        "experts",
        "ADDR,…",
        EXPERTS.parse,
        "running nodes to ask instead; by default there is one, here",
    ),
    Flag(
        "device-memory",
        "SIZE",
        parse_size,
        "of the GPU for attention; by default that runs on this machine's CPU",
    ),
)
STATUS = (
    Flag("attention", "ADDR", Address.parse, "the attention service", f"{LOOPBACK}:50051"),
    Flag("json", "", _switch, "print JSON"),
)
LAYERS = Flag("layers", "A-B", _layers, "hold only these layers, counted from 0")
ENGINE = (
    Flag(
        "device",
        "DEVICE",
        lambda text: _not_empty(text).lower(),
        "auto, cpu, or a torch device such as cuda:0",
        "auto",
    ),
    Flag("backend", "NAME", _one_of("auto", "native", "torch"), "auto, native or torch", "auto"),
    Flag(
        "context",
        "N",
        _TOKENS,
        "tokens in one request; by default the model's, if the cache fits it",
    ),
    Flag("kv-tokens", "N", _TOKENS, "tokens in the KV cache; by default sized from the memory"),
    KV_TYPE,
    STATE_MEMORY,
    Flag(
        "chunk-tokens",
        "N",
        _whole(1, 4096),
        "the most tokens in one step; by default 512 to 4096, to suit the model",
    ),
    Flag(
        "step-time",
        "S",
        _seconds,
        "seconds that a step may take for prompts while others decode",
        "0.3",
    ),
    Flag(
        "draft-tokens",
        "N",
        _whole(0, 64),
        "the most tokens guessed for a request in one step; 0 turns speculation off",
        "15",
    ),
)
_UNSET = "for requests that set none; by default the file's"
SAMPLING = (
    Flag("temperature", "T", _from_zero, _UNSET),
    Flag("top-k", "K", _whole(0, 2**32 - 1), _UNSET),
    Flag("top-p", "P", _number(0, 1), _UNSET),
    Flag("min-p", "P", _number(0, 1), _UNSET),
    Flag("repetition-penalty", "X", _number(0.001, 100), _UNSET),
    Flag("presence-penalty", "X", _number(-2, 2), "for requests that set none"),
    Flag("frequency-penalty", "X", _number(-2, 2), "for requests that set none"),
)
CHAT = (
    Flag("url", "URL", str.strip, "the gateway", f"http://{LOOPBACK}:8000"),
    API_KEY,
    Flag("system", "TEXT", str, "a system message"),
    Flag("temperature", "T", _from_zero, "0 always takes the likeliest token", "0.7"),
)
TYPE = Flag("type", "TYPE", _one_of(*FILE_TYPES), ", ".join(FILE_TYPES), FILE_TYPES[0])
BENCH = (
    Flag("cases", "CASE,…", _list_of(_one_of(*BENCH_CASES)), "what to time", ",".join(BENCH_CASES)),
    Flag("rounds", "N", _whole(1, 1000), "runs of each case, whose median counts", "3"),
)
