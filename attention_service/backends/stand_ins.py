"""Stand-ins for the expert nodes, so that a model can run before there are any.

Both answer with the hidden state that they were sent.
"""

from dataclasses import dataclass

from attention_service.ops import Routing, Tensor
from moesplit.arrays import Floats, Ints


class EchoExperts:
    """Takes the place of the runner's exchanges, so nothing leaves the device."""

    def __init__(self) -> None:
        self._hidden: Tensor = None

    def send(self, layer: int, hidden: Tensor, routing: Routing, outputs_only: bool) -> None:
        self._hidden = hidden

    def receive(self) -> Tensor:
        return self._hidden


@dataclass(frozen=True, slots=True)
class _Echo:
    hidden: Floats

    def receive(self, sums: Floats) -> None:
        sums[:] = self.hidden


class HostExperts:
    """Takes the place of the fleet."""

    def send(self, layer: int, hidden: Floats, ids: Ints, weights: Floats) -> _Echo:
        return _Echo(hidden)
