"""What every moesplit process sets up: logs, signals, and the tie to its supervisor."""

import logging
import os
import re
import resource
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum

from moesplit.errors import MoesplitError
from moesplit.host.logs import configure_logs

log = logging.getLogger(__name__)

# Set by a supervisor to its folder of sockets. The child's standard input is then a socket to it,
# on which the child answers every byte with its Condition.
SUPERVISOR_VARIABLE = "_MOESPLIT_SUPERVISOR"
RESTART_VARIABLE = "_MOESPLIT_RESTART"
# A supervisor's word for SIGTERM. Its children never take the real one, which systemd sends to all
# of a unit's processes at once: the gateway and the nodes must outlast the requests that drain.
SUPERVISOR_SIGTERM = signal.SIGUSR1

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_STOP_S = 5.0  # after draining, for a service to end by itself


class Condition(IntEnum):
    STARTING = 0
    RUNNING = 1
    # Only a restart mends these.
    STUCK = 2
    FILE_CHANGED = 3


_condition = Condition.STARTING
_is_service = False
_reloads: list[Callable[[], None]] = []


def report(condition: Condition) -> None:
    """For the supervisor, if there is one."""
    global _condition
    _condition = condition


def vital_thread(name: str, work: Callable[[], None]) -> threading.Thread:
    """A failure in it ends a service, which would otherwise go on looking healthy."""

    def run() -> None:
        try:
            work()
        except Exception:
            if not _is_service:
                raise
            log.exception("stopping, since the %s thread has failed", name)
            os._exit(1)

    return threading.Thread(target=run, name=name, daemon=True)


def on_sighup(reload: Callable[[], None]) -> None:
    """It is called on a thread of its own. If it raises MoesplitError, it must change nothing."""
    _reloads.append(reload)


def _reload_on_sighup() -> None:
    while signal.sigwait([signal.SIGHUP]):
        for reload in _reloads:
            try:
                reload()
            except MoesplitError as error:
                log.error("keeping what was read before: %s", error)


def printable(text: str) -> str:
    """Shows the characters that a terminal would obey."""
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


@contextmanager
def prepared(name: str, is_service: bool) -> Iterator[None]:
    """Within the block, a signal to stop is a KeyboardInterrupt. Later, it ends the process."""
    global _is_service
    _is_service = is_service
    try:
        if is_service:
            # It must end none of its helpers, since a terminal that closes sends it too.
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
        _prepare(name)
        if is_service:
            vital_thread("reloader", _reload_on_sighup).start()
        yield
    finally:  # nothing would catch the exception
        for stop in (signal.SIGINT, signal.SIGTERM, SUPERVISOR_SIGTERM):
            signal.signal(stop, signal.SIG_DFL)


def _prepare(name: str) -> None:
    configure_logs(name)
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


def drain_on_sigterm(
    start_draining: Callable[[], None],
    wait_s: float | None,
    stop: Callable[..., object] = signal.default_int_handler,
) -> None:
    """From now on the service counts as running. A second SIGTERM calls `stop`.

    Soon after `wait_s` the process ends, whatever it is stuck in.
    """
    order = SUPERVISOR_SIGTERM if os.environ.get(SUPERVISOR_VARIABLE) else signal.SIGTERM

    def give_up() -> None:
        log.error("stopping by force, since --drain-wait has passed")
        os._exit(1)

    def handle(*_: object) -> None:
        signal.signal(order, stop)
        if wait_s is not None:
            timer = threading.Timer(wait_s + _STOP_S, give_up)
            timer.daemon = True
            timer.start()
        start_draining()

    signal.signal(order, handle)
    report(Condition.RUNNING)


def drop_unwritten_output() -> None:
    """Or Python would try again as it exits, and fail with a status and a message of its own."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _follow_supervisor(folder: str) -> None:
    """The socket closes however the supervisor dies, even by SIGKILL."""
    with suppress(OSError):
        while os.read(0, 1024):
            os.write(0, bytes([_condition]))
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)
