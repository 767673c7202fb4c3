"""The attention service's connection to one expert node."""

import time

import grpc

from moesplit import exchange, rpc
from moesplit.address import Address
from moesplit.errors import MoesplitError, Overloaded, Unavailable
from moesplit.exchange_call import ExchangeCall, open_exchange
from moesplit.v1 import experts_pb2 as pb
from moesplit.v1.experts_pb2_grpc import ExpertsStub

# A node that answers no health check for this long is given up. Computing does not delay those.
HEALTH_TIMEOUT_S = 5.0
# For a stream that stalls while the node stays healthy. No layer takes nearly so long.
EXCHANGE_TIMEOUT_S = 120.0


class Node:
    """The engine's thread sends and receives. One other thread connects and checks."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.problem: str | None = "is not connected yet"
        self.compute_ns = 0  # in all
        self._channel = grpc.insecure_channel(str(address), rpc.CHANNEL_OPTIONS)
        self._call: ExchangeCall | None = None
        self._pending: ExchangeCall | None = None  # the call that owes a response
        self._sent_at = 0.0

    def describe(self) -> pb.DescribeResponse:
        """Raises Unavailable for what may pass."""
        try:
            return ExpertsStub(self._channel).Describe(
                pb.DescribeRequest(), timeout=HEALTH_TIMEOUT_S
            )
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                raise MoesplitError(f"{self.address} is not an expert node") from None
            raise Unavailable(str(rpc.translate(error, self.address))) from None

    def connect(self, description: pb.DescribeResponse) -> None:
        if self._call:
            self._call.close()
        self._call = open_exchange(self._channel, self.address, description)
        self.problem = None

    def check(self, interval_s: float) -> None:
        """Watches the call for this long, and then asks for the node's health."""
        if self._call and self._call.await_hangup(interval_s):
            self._give_up("closed its connection")
        elif not rpc.is_serving(self._channel, HEALTH_TIMEOUT_S):
            self._give_up("does not answer its health check")
        elif self._pending and time.monotonic() - self._sent_at > EXCHANGE_TIMEOUT_S:
            self._give_up(f"left an exchange unanswered for {EXCHANGE_TIMEOUT_S:g} s")

    def send(self, request: exchange.Request) -> None:
        """A failure is left for `receive` to report."""
        self._sent_at = time.monotonic()
        self._pending = call = None if self.problem else self._call
        if call:
            try:
                call.send(exchange.encode_request(request))
            except OSError as error:
                self._lose(call, error)

    def receive(self, sum_bytes: int) -> memoryview:
        """The sums, which are valid until the next `send`."""
        if call := self._pending:
            try:
                reply, self._pending = call.receive(), None
                sums, compute_ns = exchange.decode_response(reply, sum_bytes)
            except OSError as error:
                self._lose(call, error)
            except MoesplitError as error:  # whatever it says, the client's request is not at fault
                kind = Overloaded if isinstance(error, Overloaded) else MoesplitError
                raise kind(f"the expert node at {self.address} failed: {error}") from None
            else:
                self.compute_ns += compute_ns
                return sums
        raise Unavailable(f"the expert node at {self.address} {self.problem or 'was lost'}")

    def close(self) -> None:
        if self._call:
            self._call.close()
        self._channel.close()

    def _lose(self, call: ExchangeCall, error: OSError) -> None:
        self._pending = None
        if call is self._call:
            self._give_up(f"was lost ({error})")

    def _give_up(self, problem: str) -> None:
        """Also wakes an exchange that is waiting."""
        self.problem = self.problem or problem
        if self._call:
            self._call.interrupt()
