"""What every moesplit process sets up: logs, signals, and the tie to its supervisor."""

import logging
import os
import re
import resource
import shutil
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

# Set by a supervisor to its folder of sockets. The child's standard input is then a pipe from it.
SUPERVISOR_VARIABLE = "_MOESPLIT_SUPERVISOR"
RESTART_VARIABLE = "_MOESPLIT_RESTART"
# A supervisor's word for SIGTERM. Its children never take the real one, which systemd sends to all
# of a unit's processes at once: the gateway and the nodes must outlast the requests that drain.
SUPERVISOR_SIGTERM = signal.SIGUSR1

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Shows the characters that a terminal would obey."""
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


@contextmanager
def prepared(name: str) -> Iterator[None]:
    """Within the block, a signal to stop is a KeyboardInterrupt. Later, it ends the process."""
    try:
        _prepare(name)
        yield
    finally:  # nothing would catch the exception
        for stop in (signal.SIGINT, signal.SIGTERM, SUPERVISOR_SIGTERM):
            signal.signal(stop, signal.SIG_DFL)


def _prepare(name: str) -> None:
    logging.basicConfig(format=f"%(asctime)s {name}: %(message)s", datefmt="%H:%M:%S")
    for package in ("moesplit", "attention_service", "expert_service", "gateway"):
        logging.getLogger(package).setLevel(logging.INFO)
    # These libraries would start a thread for each core, beside our own.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    with suppress(ValueError, OSError):  # so that the listeners' own limits are the ones that bind
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(8192, hard)), hard))
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    if folder := os.environ.get(SUPERVISOR_VARIABLE):
        # Blocked before any thread starts, since a library may replace a handler that ignores it.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        signal.signal(SUPERVISOR_SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
        threading.Thread(target=_follow_supervisor, args=[folder], daemon=True).start()


def supervisor_socket(folder: str | None = None) -> str | None:
    """The path where a supervised attention service listens for its gateway, without TLS."""
    folder = folder or os.environ.get(SUPERVISOR_VARIABLE)
    return f"{folder}/attention" if folder else None


def is_restart() -> bool:
    """Whether a supervisor has started this process in place of one that died.

    Its command has worked before, so it waits out what a first start would take for a mistake.
    """
    return RESTART_VARIABLE in os.environ


def drain_on_sigterm(start_draining: Callable[[], None]) -> None:
    """A second SIGTERM, like SIGINT, stops the process at once."""
    order = SUPERVISOR_SIGTERM if os.environ.get(SUPERVISOR_VARIABLE) else signal.SIGTERM

    def handle(*_: object) -> None:
        signal.signal(order, signal.default_int_handler)
        start_draining()

    signal.signal(order, handle)


def _follow_supervisor(folder: str) -> None:
    """The pipe closes however the supervisor dies, even by SIGKILL."""
    os.read(0, 1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)
