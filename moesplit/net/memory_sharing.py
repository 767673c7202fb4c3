"""Hands a memory file to another process on the host. `Sharing` in experts.proto describes it."""

import hmac
import socket

from moesplit.v1 import experts_pb2 as pb

VERSION = 1
KEY_BYTES = 16
_TIMEOUT_S = 2.0


def socket_name(path: str) -> str:
    return "\0" + path[1:] if path.startswith("@") else path


def request(sharing: pb.Sharing) -> int:
    """Returns the descriptor, which the caller must close. Raises OSError."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_TIMEOUT_S)
        connection.connect(socket_name(sharing.path))
        connection.sendall(sharing.key)
        descriptors = socket.recv_fds(connection, 1, 1)[1]
    if not descriptors:
        raise ConnectionError("it sent no memory")
    return descriptors[0]


def grant(connection: socket.socket, key: bytes, descriptor: int) -> bool:
    """Says whether the other end had the key."""
    connection.settimeout(_TIMEOUT_S)
    has_key = hmac.compare_digest(connection.recv(KEY_BYTES), key)
    if has_key:
        socket.send_fds(connection, [b"\1"], [descriptor])
    return has_key
