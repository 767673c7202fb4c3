"""Two hosts on this machine: network namespaces at the ends of a veth pair. Needs root."""

import ctypes
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path


def _ip(*arguments: str) -> None:
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


@dataclass(frozen=True)
class Host:
    name: str
    address: str
    peer: str

    @property
    def wrapper(self) -> tuple[str, ...]:
        return "ip", "netns", "exec", self.name

    def run(self, *command: str) -> None:
        subprocess.run([*self.wrapper, *command], check=True, capture_output=True)

    def enter(self) -> None:
        """Moves the calling thread there, with all that it starts from now on."""
        with Path("/run/netns", self.name).open() as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
                raise OSError(ctypes.get_errno(), "cannot enter the namespace")

    def partition(self, cut: bool = True) -> None:
        """Its packets vanish, with no word to the other end."""
        self.run("ip", "route", "replace" if cut else "del", "blackhole", f"{self.peer}/32")


@contextmanager
def two_hosts() -> Iterator[tuple[Host, Host] | None]:
    """Both are new, so nothing is added to this machine's own network. Yields None if it cannot."""
    near, far = (
        Host(f"moesplit-{os.getpid()}-{n}", f"10.201.0.{n}", f"10.201.0.{3 - n}") for n in (1, 2)
    )
    made = []
    try:
        try:
            for host in (near, far):
                _ip("netns", "add", host.name)
                made.append(host)
            _ip(
                "-n",
                near.name,
                "link",
                "add",
                "wire",
                "type",
                "veth",
                "peer",
                "wire",
                "netns",
                far.name,
            )
        except (OSError, subprocess.CalledProcessError):
            yield None
            return
        for host in made:
            _ip("-n", host.name, "address", "add", f"{host.address}/30", "dev", "wire")
            for device in ("wire", "lo"):
                _ip("-n", host.name, "link", "set", device, "up")
        yield near, far
    finally:
        for host in made:
            _ip("netns", "delete", host.name)
