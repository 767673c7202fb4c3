"""Runs the three services as child processes, joined by unix sockets."""

import http.client
import logging
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from moesplit.cli.local_nodes import local_nodes
from moesplit.config.flag import environment_for
from moesplit.config.parse import LOCAL
from moesplit.config.services import AttentionConfig, ExpertConfig, GatewayConfig, ServeConfig
from moesplit.errors import MoesplitError
from moesplit.host import process
from moesplit.net.address import LOOPBACK, Address

log = logging.getLogger(__name__)

_RESTARTS, _RESTART_WINDOW_S = 5, 60.0  # a child that dies more often than this is given up
_STOP_TIMEOUT_S = 5.0


def _reachable(address: Address) -> Address:
    if not address.is_wildcard:
        return address
    return Address("::1" if ":" in address.host else LOOPBACK, address.port)


def _grpc_host(config: ServeConfig) -> str:
    """gRPC takes no API key, so with one it stays on loopback unless it has a guard of its own."""
    is_guarded = config.credentials.token or config.credentials.tls_client_ca
    return LOOPBACK if config.http.api_key and not is_guarded else config.http.host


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
        status = self.process.poll()
        if status is None:
            return None
        if status == -signal.SIGKILL:
            return f"the {self.arguments[0]} service was killed, perhaps for lack of memory"
        cause = f"on {signal.strsignal(-status)!r}" if status < 0 else f"with status {status}"
        return f"the {self.arguments[0]} service ended {cause}"


class Supervisor:
    def __init__(self, config: ServeConfig) -> None:
        """Checks the addresses, so that a port in use is found before a long download."""
        self._config = config
        http = Address(config.http.host, config.http.port)
        grpc = Address(_grpc_host(config), config.grpc_port)
        with http.listen("--port") as first, grpc.listen("--grpc-port") as second:
            self._http = http.bound_to(first)
            self._grpc = grpc.bound_to(second)
        self.http = _reachable(self._http)
        self.grpc = _reachable(self._grpc)
        self._children: list[_Child] = []

    @contextmanager
    def running(self, model: Path) -> Iterator[Address]:
        """Enters once the gateway is healthy, with the Inference service's address without TLS."""
        folder = tempfile.mkdtemp(prefix="moesplit-")
        private = Address(path=process.supervisor_socket(folder) or "")
        try:
            self._start_all(folder, model, private)
            while not self._is_healthy():
                for child in self._children:
                    if end := child.end():
                        raise MoesplitError(end)
                time.sleep(0.05)
            self._mark_ready()
            yield private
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

    def _start_all(self, folder: str, model: Path, private: Address) -> None:
        config = self._config
        nodes = local_nodes(model, config, folder)
        for node in nodes:
            self._start(folder, ["expert", node.model], node)

        other_nodes = [source for source in config.experts or () if source != LOCAL]
        attention = AttentionConfig(
            model=str(model),
            listen=self._grpc,
            experts=(*other_nodes, *(node.listen for node in nodes)),
            threads=config.threads,
            engine=config.engine,
            sampling=config.sampling,
            fleet=replace(config.fleet, split="width") if len(nodes) > 1 else config.fleet,
            recovery_wait=config.recovery_wait,
            operations=config.operations,
            credentials=config.credentials,
        )
        self._start(folder, ["attention", attention.model], attention)

        gateway = GatewayConfig(
            attention=(private,),
            http=replace(config.http, port=self._http.port),
            credentials=config.credentials,
        )
        self._start(folder, ["gateway"], gateway)

    def _start(
        self,
        folder: str,
        arguments: list[str],
        config: ExpertConfig | AttentionConfig | GatewayConfig,
    ) -> None:
        # Variables, unlike arguments, keep the secrets out of the list of processes.
        child = _Child(arguments, environment_for(config) | {process.SUPERVISOR_VARIABLE: folder})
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
