"""Calls that only Linux has, each with a fallback for other POSIX systems."""

import math
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

TOPOLOGY_VARIABLE = "_MOESPLIT_TOPOLOGY"  # lets a test stand in for a host with several sockets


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


def usable_threads() -> int:
    """One for each physical core that affinity and the cgroup allow."""
    return max(1, int(min(len(usable_cores()), cpu_quota())))


def memory_limit(root: Path = Path("/")) -> int:
    """The machine's memory in bytes, or less if the cgroups around this process say so."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _cgroups(root, "memory"):
        texts = _read(folder / "memory.max"), _read(folder / "memory.limit_in_bytes")
        limits += [int(text) for text in texts if text.isdigit()]
    return min(limits)


def memory_available(root: Path = Path("/")) -> int:
    """What could be taken now without swapping. Files that are merely cached do not count."""
    free = re.search(r"MemAvailable:\s*(\d+) kB", _read(root / "proc/meminfo"))
    rooms = [int(free[1]) << 10 if free else memory_limit(root)]
    for folder in _cgroups(root, "memory"):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        used = re.search(r"^(?:anon|total_rss) (\d+)", _read(folder / "memory.stat"), re.MULTILINE)
        if limit.isdigit():
            rooms.append(max(0, int(limit) - (int(used[1]) if used else 0)))
    return min(rooms)


@dataclass(frozen=True, slots=True)
class NumaNode:
    cpus: set[int]  # that this process may run on
    memory_bytes: int
    socket: str


def numa_nodes() -> dict[int, NumaNode]:
    """Those with both memory and usable CPUs."""
    nodes = {}
    root = Path(os.environ.get(TOPOLOGY_VARIABLE, "/sys/devices/system"))
    for folder in root.glob("node/node[0-9]*"):
        spans = [span.split("-") for span in _read(folder / "cpulist").split(",") if span]
        cpus = {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}
        memory = re.search(r"MemTotal:\s*([1-9]\d*) kB", _read(folder / "meminfo"))
        if memory and (cpus := cpus & os.sched_getaffinity(0)):
            package = _read(root / f"cpu/cpu{min(cpus)}/topology/physical_package_id")
            nodes[int(folder.name.removeprefix("node"))] = NumaNode(
                cpus, int(memory[1]) << 10, package
            )
    return dict(sorted(nodes.items()))


def pin_thread(cpus: Sequence[int]) -> None:
    """Keeps the calling thread, and any that it starts later, on these CPUs."""
    if hasattr(os, "sched_setaffinity"):
        with suppress(OSError):  # a refusal costs only speed
            os.sched_setaffinity(0, cpus)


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


def has_gpu_driver() -> bool:
    return shutil.which("nvidia-smi") is not None
