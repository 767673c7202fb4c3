"""A service that a supervisor runs, and whether it has ended or frozen."""

import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

from moesplit.host import process
from moesplit.host.process import Condition

_ASK_S = 0.5
# Silence is counted in questions, so a pause of the supervisor itself is held against nobody.
_PATIENCE_S = 15
_STARTING_PATIENCE_S = 300  # loading a library from a slow disk holds up all of Python's threads


class Child:
    def __init__(self, arguments: list[str], environment: dict[str, str]) -> None:
        """Starts it."""
        self.name = arguments[0]
        self.deaths: list[float] = []
        self._arguments = arguments
        self._environment = environment
        self._start()

    def restart(self) -> None:
        self.kill()
        self._environment[process.RESTART_VARIABLE] = "1"
        self._start()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        self._channel.close()

    def end(self) -> str | None:
        """How it ended, or why it must. To be called often."""
        service = f"the {self.name} service"
        status = self.process.poll()
        if status is None:
            trouble = self._trouble()
            return trouble and f"{service} {trouble}"
        if status == -signal.SIGKILL:
            return f"{service} was killed, perhaps for lack of memory"
        cause = f"on {signal.strsignal(-status)!r}" if status < 0 else f"with status {status}"
        return f"{service} ended {cause}"

    def _start(self) -> None:
        self.is_ready = False
        self.condition = Condition.STARTING
        self._asked_at = 0.0
        self._unanswered = 0
        self._channel, theirs = socket.socketpair()
        self._channel.setblocking(False)
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "moesplit", *self._arguments],
                env=self._environment,
                stdin=theirs.fileno(),
                process_group=0,  # Ctrl-C reaches only the supervisor, which stops them in order
            )

    def _trouble(self) -> str | None:
        with suppress(OSError):  # it has said nothing, or is just ending
            for answer in self._channel.recv(1024):
                self.condition = Condition(answer)
                self._unanswered = 0
        if time.monotonic() >= self._asked_at + _ASK_S:
            self._asked_at = time.monotonic()
            self._unanswered += 1
            with suppress(OSError):
                self._channel.send(b"?")
        if self.condition is Condition.STUCK:
            return "is stuck"
        is_starting = self.condition is Condition.STARTING and not self.is_ready
        patience_s = _STARTING_PATIENCE_S if is_starting else _PATIENCE_S
        if self._unanswered * _ASK_S > patience_s:
            return f"has been frozen for {patience_s} s"
        return None
