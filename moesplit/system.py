"""Calls that only Linux has, each with a fallback for other POSIX systems."""

import math
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def usable_cores(root: Path = Path("/")) -> list[list[int]]:
    """The logical CPUs of each physical core that this process may run on."""
    if not hasattr(os, "sched_getaffinity"):
        return [[cpu] for cpu in range(os.cpu_count() or 1)]
    cores: dict[str, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = _read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings or str(cpu), []).append(cpu)
    return list(cores.values())


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of the cgroups around this process, in either version."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            for ancestor in (Path(group), *Path(group).parents):
                yield root / "sys/fs/cgroup" / controllers / ancestor.relative_to("/")


def cpu_quota(root: Path = Path("/")) -> float:
    """How many CPUs' worth of time the cgroups around this process allow it."""
    quota = math.inf
    for folder in _cgroups(root, "cpu"):
        version_1 = [_read(folder / "cpu.cfs_quota_us"), _read(folder / "cpu.cfs_period_us")]
        match _read(folder / "cpu.max").split() or version_1:
            case [allowed, period] if allowed.isdigit() and period.isdigit():
                quota = min(quota, int(allowed) / int(period))
    return quota


def memory_limit(root: Path = Path("/")) -> int:
    """The machine's memory in bytes, or less if the cgroups around this process say so."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _cgroups(root, "memory"):
        texts = _read(folder / "memory.max"), _read(folder / "memory.limit_in_bytes")
        limits += [int(text) for text in texts if text.isdigit()]
    return min(limits)


def pin_thread(cpus: Sequence[int]) -> None:
    """Keeps the calling thread, and any that it starts later, on these CPUs."""
    if hasattr(os, "sched_setaffinity"):
        with suppress(OSError):  # a refusal costs only speed
            os.sched_setaffinity(0, cpus)


def keep_alive(connection: socket.socket) -> None:
    """Keeps firewalls from forgetting an idle TCP connection, and ends one that they have."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 10), ("TCP_KEEPINTVL", 5), ("TCP_USER_TIMEOUT", 30_000)):
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


@contextmanager
def whole_or_nothing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which becomes `path` only if the block completes.

    Where the system can, the file has no name until then, so even SIGKILL leaves nothing behind.
    """
    partial = path.with_name(f".{path.name}.partial")
    partial.unlink(missing_ok=True)
    try:
        unnamed = os.open(path.parent, os.O_TMPFILE | os.O_RDWR, 0o666)
    except (AttributeError, OSError):
        unnamed = None
    try:
        if unnamed is None:
            yield partial
            with partial.open("rb") as written:
                os.fsync(written.fileno())
        else:
            yield Path(f"/proc/self/fd/{unnamed}")
            os.fsync(unnamed)
            # Any dir_fd makes Python call linkat, which alone can follow the link in /proc.
            os.link(f"/proc/self/fd/{unnamed}", partial, src_dir_fd=unnamed)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
        if unnamed is not None:
            os.close(unnamed)
