"""Watches, and may change, the messages between this process's fleets and their nodes."""

from attention_service.fleet import node
from moesplit.v1 import experts_pb2 as pb


class Spy:
    """For links that are opened after it was made."""

    def __init__(self, monkeypatch):
        self.requests = []
        self.swallows = lambda address: False
        self.edit_reply = lambda address, reply: None
        open_exchange = node.open_exchange

        def open_watched(channel, address, *rest):
            return _WatchedCall(self, str(address), open_exchange(channel, address, *rest))

        monkeypatch.setattr(node, "open_exchange", open_watched)


class _WatchedCall:
    def __init__(self, spy, address, call):
        self._spy, self._address, self._call = spy, address, call

    def __getattr__(self, name):
        return getattr(self._call, name)

    def send(self, message):
        self._spy.requests.append(pb.ExchangeRequest.FromString(message))
        if not self._spy.swallows(self._address):
            self._call.send(message)

    def receive(self):
        reply = pb.ExchangeResponse.FromString(self._call.receive())
        self._spy.edit_reply(self._address, reply)
        return reply.SerializeToString()
