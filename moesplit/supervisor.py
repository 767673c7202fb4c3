"""Runs the three services as child processes, joined by unix sockets."""

import http.client
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import NoReturn

from moesplit import flags
from moesplit.address import LOOPBACK, Address
from moesplit.errors import MoesplitError
from moesplit.process import SUPERVISOR_VARIABLE

_STOP_TIMEOUT_S = 5.0


def _reachable(address: Address) -> Address:
    if not address.is_wildcard:
        return address
    return Address("::1" if ":" in address.host else LOOPBACK, address.port)


class Supervisor:
    def __init__(self, http: Address, grpc: Address) -> None:
        """Checks the addresses, so that a port in use is found before a long download."""
        with http.listen() as first, grpc.listen() as second:
            self._http, self._grpc = http.bound_to(first), grpc.bound_to(second)
        self.http, self.grpc = _reachable(self._http), _reachable(self._grpc)
        self.children: dict[str, subprocess.Popen[bytes]] = {}

    @contextmanager
    def running(self, model: str, settings: Mapping[str, object]) -> Iterator[None]:
        """Enters once the gateway is healthy. `settings` are parsed flags, for all three."""
        folder = tempfile.mkdtemp(prefix="moesplit-")
        try:
            experts = settings.get("experts")
            if not experts:
                experts = Address(path=f"{folder}/expert")
                self._start(folder, ["expert", model], settings, listen=experts)
            self._start(folder, ["attention", model], settings, listen=self._grpc, experts=experts)
            host, port = self._http.host, self._http.port
            self._start(folder, ["gateway"], settings, attention=self.grpc, host=host, port=port)
            while not self._is_healthy():
                self._check_children()
                time.sleep(0.05)
            yield
        finally:
            try:
                self._stop_children()
            finally:  # also after a second Ctrl-C
                shutil.rmtree(folder, ignore_errors=True)

    def watch(self) -> NoReturn:
        """Raises when a child ends."""
        while True:
            self._check_children()
            time.sleep(0.25)

    def _start(
        self, folder: str, arguments: list[str], settings: Mapping[str, object], **own: object
    ) -> None:
        # Variables, unlike arguments, keep the API key out of the list of processes.
        environment = os.environ | flags.to_environment({**settings, **own})
        for flag in (*flags.NODE, flags.LAYERS):  # these are meant for some other node
            environment.pop(flag.variable, None)
        self.children[arguments[0]] = subprocess.Popen(
            [sys.executable, "-P", "-m", "moesplit", *arguments],
            env=environment | {SUPERVISOR_VARIABLE: folder},
            stdin=subprocess.PIPE,
            process_group=0,  # Ctrl-C reaches only the supervisor, which stops them in order
        )

    def _is_healthy(self) -> bool:
        with closing(http.client.HTTPConnection(self.http.host, self.http.port, 1)) as connection:
            try:
                connection.request("GET", "/health")
                return connection.getresponse().status == 200
            except (OSError, http.client.HTTPException):
                return False

    def _check_children(self) -> None:
        for name, child in self.children.items():
            if (status := child.poll()) is None:
                continue
            if status == -signal.SIGKILL:
                raise MoesplitError(f"the {name} service was killed, perhaps for lack of memory")
            cause = f"on {signal.strsignal(-status)!r}" if status < 0 else f"with status {status}"
            raise MoesplitError(f"the {name} service ended {cause}")

    def _stop_children(self) -> None:
        try:
            for child in reversed(self.children.values()):
                child.terminate()
            deadline = time.monotonic() + _STOP_TIMEOUT_S
            for child in self.children.values():
                with suppress(subprocess.TimeoutExpired):
                    child.wait(max(0, deadline - time.monotonic()))
        finally:
            for child in self.children.values():
                child.kill()
                child.communicate()
