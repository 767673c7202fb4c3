"""The attention service's connection to one expert node."""

from moesplit import exchange
from moesplit.address import Address
from moesplit.client import ExpertClient
from moesplit.errors import MoesplitError, Unavailable
from moesplit.exchange_call import ExchangeCall
from moesplit.v1 import experts_pb2 as pb

# A node that answers no health check for this long is given up. Computing does not delay those.
HEALTH_TIMEOUT_S = 5.0


class Node:
    """The engine's thread sends and receives. One other thread connects and checks."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.problem: str | None = "is not connected yet"
        self.compute_ns = 0  # in all
        self.client = ExpertClient(str(address), timeout_s=HEALTH_TIMEOUT_S)
        self._call: ExchangeCall | None = None
        self._pending: ExchangeCall | None = None  # the call that owes a response

    def connect(self, description: pb.DescribeResponse) -> None:
        if self._call:
            self._call.close()
        self._call = self.client._open_exchange(description)
        self.problem = None

    def check(self, interval_s: float) -> None:
        """Watches the call for this long, and then asks for the node's health."""
        if self._call and self._call.await_hangup(interval_s):
            self.give_up("closed its connection")
        elif not self.client.is_serving():
            self.give_up("does not answer its health check")

    def give_up(self, problem: str) -> None:
        """Also wakes an exchange that is waiting."""
        self.problem = self.problem or problem
        if self._call:
            self._call.interrupt()

    def send(self, request: exchange.Request) -> None:
        """A failure is left for `receive` to report."""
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
                sums, compute_ns = exchange.decode_response(call.receive(), sum_bytes)
            except OSError as error:
                self._lose(call, error)
            except MoesplitError as error:
                raise MoesplitError(f"the expert node at {self.address} failed: {error}") from None
            else:
                self.compute_ns += compute_ns
                return sums
        raise Unavailable(f"the expert node at {self.address} {self.problem or 'was lost'}")

    def _lose(self, call: ExchangeCall, error: OSError) -> None:
        self._pending = None
        if call is self._call:
            self.give_up(f"was lost ({error})")

    def close(self) -> None:
        if self._call:
            self._call.close()
        self.client.close()
