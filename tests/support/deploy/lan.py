"""A switch with a name server, and hosts on it. Each is a new network namespace."""

import ctypes
import os
import socket
import struct
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import pytest

from benchmarks.support.network import Host
from tests.support.programs import output_of, program

_NEW_NETWORK = 0x40000000  # CLONE_NEWNET
_TYPE_A, _NO_SUCH_NAME = 1, 3


def _answer(query, names):
    labels, at = [], 12
    while length := query[at]:
        labels.append(query[at + 1 : at + 1 + length].decode().lower())
        at += 1 + length
    known = list(names.get(".".join(labels), ()))
    addresses = known if int.from_bytes(query[at + 1 : at + 3]) == _TYPE_A else []
    header = struct.pack(">5H", 0x8580 | (0 if known else _NO_SUCH_NAME), 1, len(addresses), 0, 0)
    record = struct.pack(">3HIH", 0xC00C, _TYPE_A, 1, 1, 4)  # the question's name, for 1 s
    records = b"".join(record + socket.inet_aton(address) for address in addresses)
    return query[:2] + header + query[12 : at + 5] + records


class Lan:
    def __init__(self, cleanup):
        self.names = {}  # each with its addresses
        self._cleanup, self._count = cleanup, 0
        self.switch = self._namespace()
        # Left to itself, a bridge takes the lowest address of its ports, which changes.
        self.switch.run("ip", "link", "add", "wire", "address", "02:0:0:0:0:1", "type", "bridge")
        self._bring_up(self.switch)
        # Only this thread joins the network.
        self._inside = cleanup.enter_context(ThreadPoolExecutor(1, initializer=self._enter))
        server = self.call(socket.socket, socket.AF_INET, socket.SOCK_DGRAM)
        cleanup.enter_context(closing(server)).bind((self.switch.address, 53))
        server.settimeout(0.1)
        stopped = threading.Event()
        thread = threading.Thread(target=self._serve_names, args=[server, stopped])
        thread.start()
        cleanup.callback(thread.join)
        cleanup.callback(stopped.set)

    def add_host(self):
        host, port = self._namespace(), f"port{self._count}"
        self.switch.run(
            "ip", "link", "add", port, "type", "veth", "peer", "wire", "netns", host.name
        )
        self.switch.run("ip", "link", "set", port, "master", "wire", "up")
        self._bring_up(host)
        return host

    def call(self, function, *arguments, **options):
        """Runs it on the switch."""
        return self._inside.submit(function, *arguments, **options).result()

    def _namespace(self):
        self._count += 1
        host = Host(f"moesplit-{os.getpid()}-lan{self._count}", f"10.202.0.{self._count}", "")
        if subprocess.run(
            [program("ip"), "netns", "add", host.name], capture_output=True
        ).returncode:
            pytest.skip("needs root, for network namespaces")
        self._cleanup.callback(output_of, "ip", "netns", "delete", host.name)
        return host

    def _bring_up(self, host):
        steps = f"address add {host.address}/24 dev wire\nlink set wire up\nlink set lo up\n"
        output_of("ip", "-n", host.name, "-batch", "-", input=steps)

    def _enter(self):
        with Path("/run/netns", self.switch.name).open() as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), _NEW_NETWORK) == 0

    def _serve_names(self, server, stopped):
        while not stopped.is_set():
            with suppress(OSError):  # no query, or its host has gone
                query, peer = server.recvfrom(512)
                server.sendto(_answer(query, self.names), peer)


@contextmanager
def new_lan():
    with ExitStack() as cleanup:
        yield Lan(cleanup)
