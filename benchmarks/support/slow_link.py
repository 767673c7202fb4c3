"""A link of a given speed and delay between two hosts, for kernels without netem. Needs root."""

import fcntl
import os
import select
import struct
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from benchmarks.support.network import Host

_TUNSETIFF = 0x400454CA
_PLAIN_TUN = 0x1001  # IFF_TUN | IFF_NO_PI
_MTU = 65_000  # so that carrying the packets takes little of the cores
_FRAMING = 1538 / 1448  # what Ethernet, IP and TCP add to the data in usual packets


def _carry(
    source: int, target: int, bits_per_s: float, delay_s: float, done: threading.Event
) -> None:
    os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    packets: deque[tuple[float, bytes]] = deque()  # with when they arrive
    free_at = 0.0
    while not done.is_set():
        wait_s = max(0, packets[0][0] - time.monotonic()) if packets else 0.1
        if select.select([source], [], [], wait_s)[0]:
            packet = os.read(source, _MTU)
            free_at = max(free_at, time.monotonic()) + 8 * len(packet) * _FRAMING / bits_per_s
            packets.append((free_at + delay_s, packet))
        while packets and packets[0][0] <= time.monotonic():
            os.write(target, packets.popleft()[1])


@contextmanager
def slow_link(near: Host, far: Host, bits_per_s: float, delay_s: float) -> Iterator[None]:
    """Both are for each direction. The calling thread must have entered `near`."""
    with ExitStack() as cleanup:
        ends = []
        for name, host in ("near", near), ("far", far):
            ends.append(os.open("/dev/net/tun", os.O_RDWR))
            cleanup.callback(os.close, ends[-1])
            fcntl.ioctl(ends[-1], _TUNSETIFF, struct.pack("16sH22x", name.encode(), _PLAIN_TUN))
            near.run("ip", "link", "set", name, "netns", host.name)
            host.run("ip", "link", "set", name, "mtu", str(_MTU), "up")
            host.run("ip", "route", "add", f"{host.peer}/32", "dev", name, "src", host.address)
        done = threading.Event()
        for source, target in ends, ends[::-1]:
            thread = threading.Thread(
                target=_carry, args=(source, target, bits_per_s, delay_s, done)
            )
            thread.start()
            cleanup.callback(thread.join)
        cleanup.callback(done.set)
        yield
