"""A plain HTTP port with /health and /metrics, since probes and scrapers carry no credentials."""

import logging
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from typing import Any

from prometheus_client import (
    CONTENT_TYPE_PLAIN_0_0_4,
    CollectorRegistry,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from moesplit.net.address import Address
from moesplit.net.connection_limiter import ConnectionLimiter
from moesplit.net.sockets import accepting

log = logging.getLogger(__name__)

_CONNECTIONS = 32


def metric(name: str, meaning: str, values: float | dict[Any, Any], *labels: str) -> Metric:
    """A name that ends in _total is a counter's. With labels, `values` is by tuples of theirs."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"moesplit_{name}", meaning, labels=labels)
    for keys, value in values.items() if isinstance(values, dict) else [((), values)]:
        family.add_metric([str(key) for key in keys], value)
    return family


@dataclass(frozen=True)
class Probes:
    problem: Callable[[], str | None]  # why the service is not ready
    collect: Callable[[], Iterable[Metric]]


def _handler(probes: Probes) -> type[BaseHTTPRequestHandler]:
    registry = CollectorRegistry()
    registry.register(probes)
    ProcessCollector(registry=registry)

    class Handler(BaseHTTPRequestHandler):
        timeout = 5
        raw_requestline: bytes

        def parse_request(self) -> bool:
            """Skips the headers, of which none matters, so that they take no memory."""
            self.request_version = "HTTP/1.0"
            self.requestline = ""
            self.command, self.path, *_ = [*self.raw_requestline.decode("latin-1").split(), "", ""]
            return any(not self.rfile.readline(8192).strip() for _ in range(100))

        def do_GET(self) -> None:
            status = 404
            kind = "text/plain; charset=utf-8"
            body = b"try /health or /metrics\n"
            match self.path.partition("?")[0]:
                case "/health":
                    problem = probes.problem()
                    status = 503 if problem else 200
                    body = f"{problem or 'ok'}\n".encode()
                case "/metrics":
                    status = 200
                    kind = CONTENT_TYPE_PLAIN_0_0_4
                    body = generate_latest(registry)
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, format: str, *args: object) -> None:
            """Probes come every few seconds."""

    return Handler


@contextmanager
def serving_probes(address: Address | None, probes: Probes) -> Iterator[None]:
    if address is None:
        yield
        return
    handler: Any = _handler(probes)

    def serve(connection: socket.socket, _: object) -> None:
        handler(connection, ("", 0), None)

    with (
        address.listen("--metrics-listen") as listener,
        accepting(listener, ConnectionLimiter(_CONNECTIONS), serve),
    ):
        log.info("health and metrics are at http://%s", address.bound_to(listener))
        yield
