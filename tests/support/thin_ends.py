"""A service that reverses its messages, and clients for it."""

import h2.connection
import h2.events

from moesplit import Security
from moesplit.net.http2 import calls as thin

METHOD = "/test.Echo/Reverse"


def reverse(connection, stream):
    while not stream.reset and (message := connection.receive_message(stream)) is not None:
        connection.send_message(stream, message[::-1])


def call_to(address, security=None):
    return thin.ThinCall(address, METHOD, 10, "", security or Security())


class StrictClient:
    """`h2` raises on any breach of flow control or frame size."""

    def __init__(self, address, **headers):
        self.sock, self.h2, self.events = address.connect(10), h2.connection.H2Connection(), []
        self.h2.initiate_connection()
        basics = {":method": "POST", ":scheme": "http", ":path": METHOD, ":authority": "x"}
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        self.h2.send_headers(
            1, list((basics | {"content-type": "application/grpc+proto"} | headers).items())
        )

    def until(self, kind):
        while not (found := [event for event in self.events if isinstance(event, kind)]):
            self.sock.sendall(self.h2.data_to_send())
            received = self.sock.recv(65536)
            assert received, "the server left"
            self.events += self.h2.receive_data(received)
        self.events.remove(found[0])
        return found[0]
