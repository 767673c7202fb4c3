"""A slow link, in the place of a service's unix socket."""

import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

from moesplit.net.sockets import hang_up

_READ_BYTES = 1 << 16


class Relay:
    """Those who connect to the address from now on go through it."""

    def __init__(self, address):
        self.delay_s = 0.0  # for each read
        self.reply_bytes = _READ_BYTES  # in one read
        self.alter = lambda reply: reply  # it may raise OSError, to cut the connection
        self.is_open = threading.Event()  # otherwise it holds everything back
        self.is_open.set()
        path = Path(address.removeprefix("unix:"))
        self._behind = str(path.rename(f"{path}-behind"))
        self._listener = socket.create_server(str(path), family=socket.AF_UNIX)
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self.is_open.set()
        hang_up(self._listener)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[near], daemon=True).start()

    def _serve(self, near):
        with near, socket.socket(socket.AF_UNIX) as far, suppress(OSError):
            far.connect(self._behind)
            back = threading.Thread(target=self._carry, args=[far, near, True], daemon=True)
            back.start()
            self._carry(near, far)
            back.join()

    def _carry(self, source, target, is_reply=False):
        with suppress(OSError):
            while data := source.recv(self.reply_bytes if is_reply else _READ_BYTES):
                self.is_open.wait()
                time.sleep(self.delay_s)
                target.sendall(self.alter(data) if is_reply else data)
        hang_up(source)
        hang_up(target)


def relay_stream(node):
    """In front of a node's stream port, so that its heartbeats stay quick."""
    return Relay(node.wait_for_log(r"listening on \S+ and (\S+?):?\s")[1])
