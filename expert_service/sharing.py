"""Offers the resident experts to attention services on this host, so that RAM holds them once."""

import fcntl
import logging
import os
import secrets
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import accumulate
from pathlib import Path

from moesplit import _kernels
from moesplit.errors import MoesplitError
from moesplit.net import memory_sharing
from moesplit.net.address import Address
from moesplit.net.connection_limiter import ConnectionLimiter, Permit
from moesplit.net.sockets import accepting
from moesplit.v1 import experts_pb2 as pb

log = logging.getLogger(__name__)

_CONNECTIONS = 16


def socket_path(listen: Address, folder: str | None) -> str:
    """An abstract one needs no file, but only processes of this network namespace reach it."""
    if folder:
        name = f"{socket.gethostname()[:40]}-{listen.port or Path(listen.path).name}.share"
        return str(Path(folder, name).absolute())
    return f"{listen.path}.share" if listen.path else f"@moesplit-{secrets.token_hex(8)}"


def _memory_file(size: int, cleanup: ExitStack) -> tuple[int, int]:
    """A descriptor for writing, and one that can only read."""
    if sys.platform != "linux":
        raise OSError("that needs Linux")
    writable = os.memfd_create("moesplit-experts", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    os.ftruncate(writable, size)
    # A reader would die of a file that shrank.
    fcntl.fcntl(writable, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL)
    readable = os.open(f"/proc/self/fd/{writable}", os.O_RDONLY)
    cleanup.callback(os.close, readable)
    os.fchmod(writable, 0o400)  # so that a reader cannot open it anew for writing
    return writable, readable


def _listener(path: str, cleanup: ExitStack) -> socket.socket:
    if path.startswith("@"):
        return socket.create_server(memory_sharing.socket_name(path), family=socket.AF_UNIX)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    listener = Address(path=path).listen()
    cleanup.callback(Path(path).unlink, missing_ok=True)
    return listener


def _move(layers: Sequence[_kernels.ExpertLayer], file: int, offsets: Sequence[int]) -> None:
    for layer, offset in zip(layers, offsets, strict=True):
        layer.share(file, offset)
    log.info("sharing the experts' memory with an attention service on this host")


@contextmanager
def offering(
    path: str,
    layers: Sequence[_kernels.ExpertLayer],
    between_loads: Callable[[Callable[[], None]], None],
) -> Iterator[pb.Sharing | None]:
    """The experts stay in private memory until somebody asks, since that is surer of huge pages.

    `between_loads` has a function run where nothing else changes the layers.
    """
    *offsets, size = accumulate((layer.shared_bytes for layer in layers), initial=0)
    key = secrets.token_bytes(memory_sharing.KEY_BYTES)

    def serve(connection: socket.socket, permit: Permit) -> None:
        if memory_sharing.grant(connection, key, readable):
            between_loads(partial(_move, layers, writable, offsets))

    with ExitStack() as cleanup:
        sharing = None
        try:
            writable, readable = _memory_file(size, cleanup)
            listener = cleanup.enter_context(_listener(path, cleanup))
        except (OSError, MoesplitError) as error:
            log.warning("a GPU on this host will have to read experts from the file: %s", error)
        else:
            cleanup.enter_context(accepting(listener, ConnectionLimiter(_CONNECTIONS), serve))
            sharing = pb.Sharing(
                version=memory_sharing.VERSION, path=path, key=key, region_offsets=offsets
            )
        yield sharing
