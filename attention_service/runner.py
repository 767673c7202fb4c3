"""The graph runner: captures a step once, cut at every exchange, and replays it."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from attention_service.backends.base import Action, Backend, CaptureError
from attention_service.batch import StepBatch
from attention_service.layers.decoder import Decoder
from attention_service.ops import Routing, Tensor
from moesplit.arrays import Floats, Ints

log = logging.getLogger(__name__)


class Pending(Protocol):
    def receive(self, sums: Floats) -> None: ...


class Exchanger(Protocol):
    def send(self, layer: int, hidden: Floats, ids: Ints, weights: Floats) -> Pending: ...


@dataclass(slots=True)
class _Current:
    """The step being run. Only so many rows are real, and padding reaches no expert."""

    fleet: Exchanger
    pending: Pending | None = None
    tokens: int = 0
    outputs: int = 0
    between_layers: Action = lambda: None


class _Pass:
    """One pass through the model's code. It turns the model's exchanges into host actions."""

    def __init__(
        self,
        backend: Backend,
        current: _Current,
        on_host: Callable[[Action], None],
    ) -> None:
        self._backend, self._current, self._on_host = backend, current, on_host
        self._sent: tuple[Tensor, Routing, bool] | None = None

    def send(self, layer: int, hidden: Tensor, routing: Routing, outputs_only: bool) -> None:
        backend, current = self._backend, self._current
        states, ids, weights = backend.to_host("exchange", hidden, routing.ids, routing.weights)
        # Held until `receive`, so that no op takes their buffers: a failover sends them again.
        self._sent = hidden, routing, outputs_only

        def send() -> None:
            if count := current.outputs if outputs_only else current.tokens:
                backend.wait()
                rows = states[:count], ids[:count], weights[:count]
                current.pending = current.fleet.send(layer, *rows)

        self._on_host(send)

    def receive(self) -> Tensor:
        assert self._sent is not None
        current, (hidden, _, outputs_only) = self._current, self._sent
        sums, upload = self._backend.from_host(hidden)
        self._sent = None

        def collect() -> None:
            if count := current.outputs if outputs_only else current.tokens:
                assert current.pending
                current.pending.receive(sums[:count])
            current.between_layers()

        self._on_host(collect)
        return upload()


@dataclass(frozen=True, slots=True)
class _Graph:
    actions: list[Action]  # segments, and the host's work between them
    logits: Floats


class GraphRunner:
    """Owns the model and the backend. Closing it frees both."""

    def __init__(self, model: Decoder, backend: Backend, fleet: Exchanger) -> None:
        self._model, self._backend = model, backend
        self._current = _Current(fleet)
        self.eager_reason: str | None = None
        self._graphs: dict[int | None, _Graph] = {}
        try:
            for bucket in backend.buckets:
                self._graphs[bucket] = self._capture(bucket)
        except CaptureError as error:
            self.drop_graphs(f"they cannot be captured: {error}")
        if backend.rehearsal_tokens:  # last, so that it meets the memory that is really left
            self._run_eagerly(backend.padding(backend.rehearsal_tokens))
        backend.wait()

    def step(
        self,
        batch: StepBatch,
        on_start: Action = lambda: None,
        between_layers: Action = lambda: None,
        eagerly: bool = False,
    ) -> Floats:
        """Logits [outputs, vocabulary], which are valid until the next step.

        `on_start` is called when the step is loaded, and native code is about to free the GIL.
        `between_layers` is called with no exchange in flight, and may raise to drop the step.
        """
        bucket = self._backend.bucket_for(batch) if self._graphs and not eagerly else None
        embedded = self._backend.load(batch, self._model.embed(batch.token_ids), bucket)
        self._current.tokens, self._current.outputs = len(batch.token_ids), len(batch.output_rows)
        self._current.between_layers = between_layers
        on_start()
        if graph := self._graphs.get(bucket):
            for action in graph.actions:
                action()
            logits = graph.logits
        else:
            logits = self._run_eagerly(embedded)
        self._backend.wait()
        return logits[: self._current.outputs]

    def use_fleet(self, fleet: Exchanger) -> None:
        self._current.fleet = fleet

    def drop_graphs(self, reason: str) -> None:
        log.warning("steps run without graphs, and more slowly: %s", reason)
        self.eager_reason = reason
        self._graphs.clear()

    def copy_page(self, source: int, target: int) -> None:
        self._backend.copy_page(source, target)

    def close(self) -> None:
        self._graphs.clear()
        del self._model
        self._backend.close()

    def _forward(self, embedded: Tensor, on_host: Callable[[Action], None]) -> Floats:
        experts = _Pass(self._backend, self._current, on_host)
        return self._backend.to_host("logits", self._model(self._backend.ops, experts, embedded))[0]

    def _run_eagerly(self, embedded: Tensor) -> Floats:
        return self._forward(embedded, lambda action: action())

    def _capture(self, bucket: int) -> _Graph:
        embedded = self._backend.padding(bucket)
        actions: list[Action | None] = []

        def warm_up() -> None:
            self._run_eagerly(embedded)

        with self._backend.capture(warm_up) as cut:
            logits = self._forward(embedded, lambda action: actions.extend([cut(), action]))
            actions.append(cut())
        return _Graph([action for action in actions if action], logits)
