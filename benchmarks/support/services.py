"""Starts the services that a benchmark measures, and reads and shows their figures."""

import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from attention_service.fleet.fleet import Fleet
from moesplit.client import InferenceClient
from moesplit.config.groups import FleetConfig
from moesplit.errors import Unavailable
from moesplit.net.address import Address
from moesplit.v1.inference_pb2 import NodeStatus
from moesplit.weights.checkpoint import Checkpoint

_READY = re.compile(r"at http://(?P<http>\S+)/v1, and for gRPC at (?P<grpc>\S+)\. ")


def command(*arguments: object) -> list[str]:
    return [sys.executable, "-m", "moesplit", *map(str, arguments)]


@dataclass(frozen=True, slots=True)
class Server:
    client: InferenceClient
    http: Address
    pid: int


@contextmanager
def serving(model: Path | str, *flags: object) -> Iterator[Server]:
    """`moesplit serve` on the CPU and on free ports, once it is ready."""
    arguments = command("serve", model, "--device=cpu", "--port=0", "--grpc-port=0", *flags)
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as serve:
        try:
            assert serve.stdout
            ready = next(filter(None, map(_READY.search, serve.stdout)), None)
            if ready is None:
                raise SystemExit("moesplit serve ended before it was ready")
            with InferenceClient(ready["grpc"]) as client:
                yield Server(client, Address.parse(ready["http"]), serve.pid)
        finally:
            serve.terminate()


@dataclass(frozen=True, slots=True)
class Process:
    address: Address
    popen: subprocess.Popen[bytes]


def _stop_if_it_fails(popen: subprocess.Popen[bytes], log: Path) -> None:
    """Or else the benchmark would wait for it for ever. One that is killed has not failed."""
    if popen.wait() > 0:
        print(log.read_text(), file=sys.stderr)
        signal.raise_signal(signal.SIGINT)


@contextmanager
def service(
    arguments: Sequence[object], wrapper: Sequence[str] = (), listen: Address | None = None
) -> Iterator[Process]:
    """An expert node or an attention service, by default on a unix socket."""
    with tempfile.TemporaryDirectory() as folder:
        address = listen or Address(path=f"{folder}/socket")
        wrapped = [*wrapper, *command(*arguments, "--listen", address)]
        log = Path(folder, "log")
        with (
            log.open("w") as file,
            subprocess.Popen(wrapped, stderr=file) as popen,
        ):
            threading.Thread(target=_stop_if_it_fails, args=(popen, log), daemon=True).start()
            try:
                yield Process(address, popen)
            finally:
                popen.kill()


@contextmanager
def fleet_of(
    checkpoint: Checkpoint, wrappers: Sequence[Sequence[str]], config: FleetConfig
) -> Iterator[Fleet]:
    """A node under each wrapper, for a benchmark that plays the attention service."""
    with ExitStack() as cleanup:
        nodes = [
            cleanup.enter_context(service(["expert", checkpoint.path, "--name", index], wrapper))
            for index, wrapper in enumerate(wrappers)
        ]
        fleet = cleanup.enter_context(
            closing(Fleet(checkpoint, [n.address for n in nodes], config))
        )
        fleet.connect()
        yield fleet


def one_node(checkpoint: Checkpoint) -> AbstractContextManager[Fleet]:
    return fleet_of(checkpoint, [()], FleetConfig())


def await_warm(client: InferenceClient, nodes: int) -> None:
    """Until so many nodes serve, each with just its share."""
    while True:
        with suppress(Unavailable):
            status = client.status()
            serving = [n for n in status.nodes if n.state == NodeStatus.STATE_SERVING]
            if (
                not status.problem
                and sum(n.experts_held == n.experts_assigned for n in serving) == nodes
            ):
                return
        time.sleep(0.05)


def status_mb(pid: int, field: str) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) * 1024 / 1e6


def summary(values: Sequence[float], digits: int = 1) -> str:
    return f"{median(values):7.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"
