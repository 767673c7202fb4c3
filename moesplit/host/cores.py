"""Where this process computes, in a form that other processes can compare with their own."""

import hashlib
import socket
from pathlib import Path

from moesplit.host import system
from moesplit.v1.experts_pb2 import Cores

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def own_cores() -> Cores:
    """Call it before any thread is pinned."""
    kernel = _BOOT_ID.read_bytes() if _BOOT_ID.exists() else socket.gethostname().encode()
    cpus = [cpu for core in system.usable_cores() for cpu in core]
    return Cores(host=hashlib.sha256(kernel).hexdigest()[:16], cpus=cpus)


def overlap(first: Cores, second: Cores) -> bool:
    return first.host == second.host and not set(first.cpus).isdisjoint(second.cpus)
