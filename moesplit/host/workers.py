"""A script in a process of its own, for work that could hang or crash its caller."""

import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from queue import LifoQueue
from typing import Any

from moesplit.errors import MoesplitError, Overloaded, Unavailable

# How a process ends when its work is too much for it. Any other end is no fault of the work's.
OVERWHELMED = (1, -signal.SIGPROF, -signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT)
PATIENCE_S = 60  # beyond the workers' own limits, which count only their CPU time


class Overwhelmed(MoesplitError):
    pass


class Worker:
    """The other end of `channel` is the script's standard input. It must end when that closes."""

    def __init__(self, script: Path) -> None:
        self.channel, theirs = Pipe()
        command = [sys.executable, "-P", str(script)]
        quiet = subprocess.DEVNULL
        try:
            with theirs:  # in a group of its own, so that Ctrl-C does not reach it
                self._process = subprocess.Popen(
                    command, stdin=theirs.fileno(), stdout=quiet, stderr=quiet, process_group=0
                )
        except OSError as error:
            raise Overloaded(f"cannot start a process: {error.strerror}") from None

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def ask(self, *arguments: object) -> Any:
        """Of a script that runs `answer_with`. Raises Overwhelmed or Unavailable."""
        watchdog = threading.Timer(PATIENCE_S, self._process.kill)
        watchdog.daemon = True
        watchdog.start()
        try:
            # Unlike the channel's own methods, these let go of the GIL for each 64 KiB.
            with open(self.channel.fileno(), "wb", closefd=False) as requests:
                pickle.dump(arguments, requests, pickle.HIGHEST_PROTOCOL)
            with open(self.channel.fileno(), "rb", closefd=False) as answers:
                return pickle.load(answers)
        except (EOFError, OSError, pickle.UnpicklingError):
            if self._process.wait() in OVERWHELMED:
                raise Overwhelmed("it takes too much time or memory") from None
            raise Unavailable("a helper process was lost; try again") from None
        finally:
            watchdog.cancel()


class WorkerPool:
    """For any thread. The processes start when they are first needed."""

    def __init__(self, script: Path, count: int) -> None:
        self._script = script
        self._idle: LifoQueue[Worker | None] = LifoQueue()
        for _ in range(count):
            self._idle.put(None)

    def ask(self, *arguments: object) -> Any:
        """As `Worker.ask`, but a process that is lost has one successor."""
        worker = self._idle.get()
        try:
            if worker and not worker.has_ended():
                with suppress(Unavailable):
                    return worker.ask(*arguments)
            worker = Worker(self._script)
            return worker.ask(*arguments)
        finally:
            self._idle.put(worker)


def answer_with(work: Callable[..., object]) -> None:
    """For the script. It returns when its caller has gone."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # requests may still be draining
    with suppress(EOFError, OSError), open(sys.stdin.fileno(), "wb", closefd=False) as answers:
        while True:
            pickle.dump(work(*pickle.load(sys.stdin.buffer)), answers, pickle.HIGHEST_PROTOCOL)
            answers.flush()
