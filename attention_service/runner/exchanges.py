"""What the model sees as its experts: the nodes, now or in a recording, and the device."""

from typing import Any, Protocol

from attention_service.backends.base import Action, Backend, Cut, DeviceExperts, Exchanger, Pending
from attention_service.ops import Routing, Tensor
from moesplit._kernels import PythonSegment, Segment, StepProgram
from moesplit.arrays import Floats, Ints


class RoundTrips(Protocol):
    """To the nodes and back, with the backend's static arrays."""

    def send(
        self, layer: int, hidden: Floats, ids: Ints, weights: Floats, outputs_only: bool
    ) -> None: ...

    def receive(self, sums: Floats) -> None: ...


class EagerTrips:
    """Makes each exchange as the model's code reaches it."""

    def __init__(self, backend: Backend, fleet: Exchanger, tokens: int, outputs: int) -> None:
        """Only so many rows are real, and padding reaches no expert."""
        self._backend = backend
        self._fleet = fleet
        self._tokens = tokens
        self._outputs = outputs
        self._sent: tuple[int, Pending] | None = None

    def send(
        self, layer: int, hidden: Floats, ids: Ints, weights: Floats, outputs_only: bool
    ) -> None:
        rows = self._outputs if outputs_only else self._tokens
        if rows:
            self._backend.wait()
            self._sent = rows, self._fleet.send(layer, hidden[:rows], ids[:rows], weights[:rows])

    def receive(self, sums: Floats) -> None:
        if self._sent:
            rows, pending = self._sent
            self._sent = None
            pending.receive(sums[:rows])


class RecordedTrips:
    """Turns the exchanges into a program's actions, with the segments between them."""

    def __init__(self, backend: Backend, cut: Cut) -> None:
        self.program = StepProgram()
        self._backend = backend
        self._cut = cut

    def send(
        self, layer: int, hidden: Floats, ids: Ints, weights: Floats, outputs_only: bool
    ) -> None:
        self.end_segment()
        self.program.add_send(layer, hidden, ids, weights, outputs_only)

    def receive(self, sums: Floats) -> None:
        self.end_segment()
        self.program.add_receive(sums)

    def end_segment(self) -> None:
        replay = self._cut()
        if isinstance(replay, Segment):
            self.program.add_segment(replay)
        elif replay:
            self.program.add_segment(PythonSegment(replay, self._backend.wait))


class StepExperts:
    """The device multiplies what it has cached while the nodes work on the rest."""

    def __init__(
        self,
        backend: Backend,
        trips: RoundTrips,
        device: DeviceExperts | None,
        after_layer: Action = lambda: None,
    ) -> None:
        self._backend = backend
        self._trips = trips
        self._device = device
        self._after_layer = after_layer
        # Held until `receive`, so that no op takes their buffers: a failover sends them again.
        self._sent: tuple[Tensor, Routing, Any] | None = None

    def send(self, layer: int, hidden: Tensor, routing: Routing, outputs_only: bool) -> None:
        device = self._device
        if not (device and device.holds_all):
            states, ids, weights = self._backend.to_host(
                "exchange", hidden, routing.ids, routing.weights
            )
            self._trips.send(layer, states, ids, weights, outputs_only)
        self._sent = hidden, routing, device and device.multiply(layer, hidden, routing)

    def receive(self) -> Tensor:
        assert self._sent is not None
        hidden, _, products = self._sent
        device = self._device
        if device and device.holds_all:
            self._sent = None
            self._after_layer()
            return device.total(products, None)
        sums, upload = self._backend.from_host(hidden)
        self._sent = None
        self._trips.receive(sums)
        self._after_layer()
        return device.total(products, sums) if device else upload()
