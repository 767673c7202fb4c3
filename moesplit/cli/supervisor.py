"""Runs the three services as child processes, joined by unix sockets."""

import http.client
import logging
import shutil
import signal
import ssl
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from moesplit.cli.child import Child
from moesplit.cli.local_nodes import local_nodes
from moesplit.cli.model_watch import ModelWatch
from moesplit.config.flag import environment_for
from moesplit.config.parse import LOCAL
from moesplit.config.services import (
    AttentionConfig,
    ExpertConfig,
    GatewayConfig,
    ServeConfig,
    check_joining,
)
from moesplit.errors import MoesplitError
from moesplit.host import process
from moesplit.host.process import Condition
from moesplit.net.address import LOOPBACK, Address

log = logging.getLogger(__name__)

_RESTARTS, _RESTART_WINDOW_S = 5, 60.0  # a child that dies more often than this is given up
_STOP_TIMEOUT_S = 5.0
_LAST_STEP_S = 2.0  # beyond --drain-wait, for the errors of unfinished requests to reach clients


def _reachable(address: Address) -> Address:
    if not address.is_wildcard:
        return address
    return Address("::1" if ":" in address.host else LOOPBACK, address.port)


def _grpc_host(config: ServeConfig) -> str:
    """gRPC takes no API key, so with one it stays on loopback unless it has a guard of its own."""
    stays = config.http.has_keys and not config.credentials.is_guarded
    return LOOPBACK if stays else config.http.host


class Supervisor:
    def __init__(self, config: ServeConfig) -> None:
        """Checks the addresses, so that a port in use is found before a long download."""
        self._config = config
        http = Address(config.http.host, config.http.port)
        grpc = Address(_grpc_host(config), config.grpc_port)
        check_joining(config.accept_nodes, http, config.credentials)
        with http.listen("--port") as first, grpc.listen("--grpc-port") as second:
            self._http = http.bound_to(first)
            self._grpc = grpc.bound_to(second)
        self.http = _reachable(self._http)
        self.grpc = _reachable(self._grpc)
        self._children: list[Child] = []
        self._model: ModelWatch | None = None
        process.on_sighup(self._pass_sighup_on)

    @contextmanager
    def running(self, model: Path) -> Iterator[Address]:
        """Enters once the gateway is healthy, with the Inference service's address without TLS."""
        folder = tempfile.mkdtemp(prefix="moesplit-")
        private = Address(path=process.supervisor_socket(folder) or "")
        try:
            self._model = ModelWatch(model)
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
        """Restarts the children that need it. After SIGTERM, returns once requests have drained."""
        stopping: list[bool] = []
        process.drain_on_sigterm(lambda: stopping.append(True), wait_s=None)
        while not stopping:
            if not all(child.is_ready for child in self._children) and self._is_healthy():
                self._mark_ready()
            for child in self._children:
                end = child.end()
                if end and self._can_start(child):
                    self._restart(child, end)
            self._follow_model()
            time.sleep(0.1)
        self._drain()

    def _pass_sighup_on(self) -> None:
        """Children start with it blocked, so one that is still starting takes it later."""
        for child in self._children:
            child.process.send_signal(signal.SIGHUP)

    def _drain(self) -> None:
        """The gateway is last, since it passes on what the attention service has still to say."""
        deadline = time.monotonic() + self._config.operations.drain_wait + _LAST_STEP_S
        for name in ("attention", "gateway"):
            child = next(child for child in self._children if child.name == name)
            child.process.send_signal(process.SUPERVISOR_SIGTERM)
            while not child.end() and time.monotonic() < deadline:
                time.sleep(0.02)

    def _mark_ready(self) -> None:
        for child in self._children:
            child.is_ready = True

    def _can_start(self, child: Child) -> bool:
        """On a file that is missing or half written, it would only die again."""
        assert self._model
        return child.name == "gateway" or self._model.is_untouched() or self._model.is_ready()

    def _restart(self, child: Child, end: str) -> None:
        assert self._model
        now = time.monotonic()
        child.deaths = [*(at for at in child.deaths if at > now - _RESTART_WINDOW_S), now]
        if len(child.deaths) > _RESTARTS:
            raise MoesplitError(f"{end}, and has been restarted {_RESTARTS} times within a minute")
        log.warning("%s; starting it again", end)
        if child.name != "gateway" and self._model.is_replaced():
            self._reload_model()  # or it would have other weights than the rest
        else:
            child.restart()

    def _follow_model(self) -> None:
        assert self._model
        has_changed = any(child.condition is Condition.FILE_CHANGED for child in self._children)
        if has_changed and self._model.is_ready():
            self._reload_model()

    def _reload_model(self) -> None:
        assert self._model
        log.warning("%s has changed, so every service that reads it starts again", self._model.path)
        self._model = ModelWatch(self._model.path)
        readers = [child for child in self._children if child.name != "gateway"]
        for child in readers:
            child.kill()
        for child in readers:
            child.restart()

    def _start_all(self, folder: str, model: Path, private: Address) -> None:
        config = self._config
        nodes = local_nodes(model, config, folder)
        for node in nodes:
            self._start(folder, ["expert", str(model)], replace(node, log=config.log))

        other_nodes = [source for source in config.experts or () if source != LOCAL]
        attention = AttentionConfig(
            model=str(model),
            listen=self._grpc,
            experts=(*other_nodes, *(node.listen for node in nodes)),
            accept_nodes=config.accept_nodes,
            threads=config.threads,
            engine=config.engine,
            offer=config.offer,
            sampling=config.sampling,
            fleet=replace(config.fleet, split="width") if len(nodes) > 1 else config.fleet,
            recovery_wait=config.recovery_wait,
            operations=config.operations,
            log=config.log,
            credentials=config.credentials,
        )
        self._start(folder, ["attention", attention.model], attention)

        gateway = GatewayConfig(
            attention=(private,),
            http=replace(config.http, port=self._http.port),
            drain_wait=config.operations.drain_wait,
            log=config.log,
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
        child = Child(arguments, environment_for(config) | {process.SUPERVISOR_VARIABLE: folder})
        self._children.append(child)

    def _is_healthy(self) -> bool:
        place = self.http.host, self.http.port
        connection = http.client.HTTPConnection(*place, timeout=1)
        if self._config.http.https_cert:  # it is our own child, under whatever name
            unchecked = ssl._create_unverified_context()
            connection = http.client.HTTPSConnection(*place, timeout=1, context=unchecked)
        with closing(connection):
            try:
                connection.request("GET", "/health")
                return connection.getresponse().status == 200
            except (OSError, http.client.HTTPException):
                return False

    def _stop_children(self) -> None:
        try:
            for child in reversed(self._children):
                # One that is ready would drain on the second. One that is still importing would
                # print a traceback on SIGINT.
                has_started = child.is_ready or child.condition is not Condition.STARTING
                stop = signal.SIGINT if has_started else process.SUPERVISOR_SIGTERM
                child.process.send_signal(stop)
            deadline = time.monotonic() + _STOP_TIMEOUT_S
            for child in self._children:
                with suppress(subprocess.TimeoutExpired):
                    child.process.wait(max(0, deadline - time.monotonic()))
        finally:
            for child in self._children:
                child.kill()
