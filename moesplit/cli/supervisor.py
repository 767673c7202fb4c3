"""Runs the three services as child processes, joined by unix sockets."""

import http.client
import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from moesplit.cli.local_nodes import local_nodes
from moesplit.config import flags
from moesplit.config.flag import to_environment
from moesplit.config.parse import LOCAL
from moesplit.errors import MoesplitError
from moesplit.host import process
from moesplit.net.address import LOOPBACK, Address

log = logging.getLogger(__name__)

_RESTARTS, _RESTART_WINDOW_S = 5, 60.0  # a child that dies more often than this is given up
_STOP_TIMEOUT_S = 5.0
_LAST_PORT = 65535


def _reachable(address: Address) -> Address:
    if not address.is_wildcard:
        return address
    return Address("::1" if ":" in address.host else LOOPBACK, address.port)


@dataclass(slots=True)
class _Child:
    arguments: list[str]
    environment: dict[str, str]
    process: subprocess.Popen[bytes] = field(init=False)
    is_ready: bool = False
    deaths: list[float] = field(default_factory=list)

    def start(self) -> None:
        self.is_ready = False
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "moesplit", *self.arguments],
            env=self.environment,
            stdin=subprocess.PIPE,
            process_group=0,  # Ctrl-C reaches only the supervisor, which stops them in order
        )

    def end(self) -> str | None:
        """How it ended, if it has."""
        if (status := self.process.poll()) is None:
            return None
        if status == -signal.SIGKILL:
            return f"the {self.arguments[0]} service was killed, perhaps for lack of memory"
        cause = f"on {signal.strsignal(-status)!r}" if status < 0 else f"with status {status}"
        return f"the {self.arguments[0]} service ended {cause}"


class Supervisor:
    def __init__(self, http: Address, grpc: Address) -> None:
        """Checks the addresses, so that a port in use is found before a long download."""
        with http.listen("--port") as first, grpc.listen("--grpc-port") as second:
            self._http, self._grpc = http.bound_to(first), grpc.bound_to(second)
        self.http, self.grpc = _reachable(self._http), _reachable(self._grpc)
        self._children: list[_Child] = []

    @contextmanager
    def running(self, model: str, settings: Mapping[str, Any]) -> Iterator[None]:
        """Enters once the gateway is healthy. `settings` are parsed flags, for all three."""
        folder = tempfile.mkdtemp(prefix="moesplit-")
        self.private = process.supervisor_socket(folder)  # the Inference service, without TLS
        try:
            self._start_all(folder, model, settings)
            while not self._is_healthy():
                if end := next(filter(None, (child.end() for child in self._children)), None):
                    raise MoesplitError(end)
                time.sleep(0.05)
            self._mark_ready()
            yield
        finally:
            try:
                self._stop_children()
            finally:  # also after a second Ctrl-C
                shutil.rmtree(folder, ignore_errors=True)

    def watch(self) -> None:
        """Restarts children that end. After SIGTERM, returns once the requests have drained."""
        stopping: list[bool] = []
        process.drain_on_sigterm(lambda: stopping.append(True))
        while not stopping:
            if not all(child.is_ready for child in self._children) and self._is_healthy():
                self._mark_ready()
            for child in self._children:
                if end := child.end():
                    self._restart(child, end)
            time.sleep(0.1)
        attention = next(
            child.process for child in self._children if child.arguments[0] == "attention"
        )
        attention.send_signal(process.SUPERVISOR_SIGTERM)
        attention.wait()

    def _mark_ready(self) -> None:
        for child in self._children:
            child.is_ready = True

    def _restart(self, child: _Child, end: str) -> None:
        now = time.monotonic()
        child.deaths = [*(at for at in child.deaths if at > now - _RESTART_WINDOW_S), now]
        if len(child.deaths) > _RESTARTS:
            raise MoesplitError(f"{end}, and has been restarted {_RESTARTS} times within a minute")
        log.warning("%s; starting it again", end)
        child.process.communicate()
        child.environment[process.RESTART_VARIABLE] = "1"
        child.start()

    def _start_all(self, folder: str, model: str, settings: Mapping[str, Any]) -> None:
        nodes, probes = local_nodes(Path(model), settings), settings.get("metrics_listen")
        if probes and probes.port + len(nodes) > _LAST_PORT:
            raise MoesplitError(
                f"local nodes take the ports after that of --metrics-listen, so it can be at most "
                f"{_LAST_PORT - len(nodes)}"
            )
        experts = [source for source in settings.get("experts") or [] if source != LOCAL]
        for index, own in enumerate(nodes, 1):
            experts.append(Address(path=f"{folder}/expert{index}"))
            if probes:  # on the ports after the attention service's
                own["metrics_listen"] = replace(
                    probes,
                    port=probes.port and probes.port + index,
                    path=probes.path and f"{probes.path}.{index}",
                )
            self._start(folder, ["expert", model], {**settings, **own, "listen": experts[-1]})
        split = "width" if len(nodes) > 1 else settings.get("split")
        own = {"listen": self._grpc, "experts": experts, "split": split}
        self._start(folder, ["attention", model], {**settings, **own})
        own = {"attention": self.private, "host": self._http.host, "port": self._http.port}
        self._start(folder, ["gateway"], {**settings, **own})

    def _start(self, folder: str, arguments: list[str], settings: Mapping[str, object]) -> None:
        # Meant for other nodes, or for one process alone. What counts here is in `settings`.
        others = {flag.variable for flag in (*flags.NODE, flags.LAYERS, *flags.OPERATION)}
        inherited = {name: value for name, value in os.environ.items() if name not in others}
        # Variables, unlike arguments, keep the secrets out of the list of processes.
        own = to_environment(settings) | {process.SUPERVISOR_VARIABLE: folder}
        child = _Child(arguments, inherited | own)
        child.start()
        self._children.append(child)

    def _is_healthy(self) -> bool:
        with closing(http.client.HTTPConnection(self.http.host, self.http.port, 1)) as connection:
            try:
                connection.request("GET", "/health")
                return connection.getresponse().status == 200
            except (OSError, http.client.HTTPException):
                return False

    def _stop_children(self) -> None:
        children = [child.process for child in self._children]
        try:
            for each in reversed(self._children):
                # One that is ready would drain on the second. One that is still importing would
                # print a traceback on SIGINT.
                stop = signal.SIGINT if each.is_ready else process.SUPERVISOR_SIGTERM
                each.process.send_signal(stop)
            deadline = time.monotonic() + _STOP_TIMEOUT_S
            for child in children:
                with suppress(subprocess.TimeoutExpired):
                    child.wait(max(0, deadline - time.monotonic()))
        finally:
            for child in children:
                child.kill()
                child.communicate()
