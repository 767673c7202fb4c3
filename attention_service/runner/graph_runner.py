"""The graph runner: captures a step once, cut at every exchange, and replays it in one call."""

import logging
from dataclasses import dataclass
from typing import Protocol

from attention_service.backends.base import Action, Backend, CaptureError, Cut
from attention_service.batch import StepBatch
from attention_service.fleet.fleet import Fleet
from attention_service.layers.decoder import Decoder
from attention_service.ops import Experts, Routing, Tensor
from moesplit._kernels import Interrupt, PythonSegment, Segment, StepProgram
from moesplit.arrays import Floats, Ints

log = logging.getLogger(__name__)


class Pending(Protocol):
    """An exchange in flight. Dropping it gives up the answer."""

    def receive(self, sums: Floats) -> None: ...


class Exchanger(Protocol):
    def send(self, layer: int, hidden: Floats, ids: Ints, weights: Floats) -> Pending: ...


class _EagerExperts:
    """Makes each exchange as the model's code reaches it."""

    def __init__(
        self, backend: Backend, fleet: Exchanger, tokens: int, outputs: int, after_layer: Action
    ) -> None:
        """Only so many rows are real, and padding reaches no expert."""
        self._backend = backend
        self._fleet = fleet
        self._tokens = tokens
        self._outputs = outputs
        self._after_layer = after_layer
        self._sent: tuple[Tensor, int, Pending | None] | None = None

    def send(self, layer: int, hidden: Tensor, routing: Routing, outputs_only: bool) -> None:
        states, ids, weights = self._backend.to_host(
            "exchange", hidden, routing.ids, routing.weights
        )
        rows = self._outputs if outputs_only else self._tokens
        pending = None
        if rows:
            self._backend.wait()
            pending = self._fleet.send(layer, states[:rows], ids[:rows], weights[:rows])
        self._sent = hidden, rows, pending

    def receive(self) -> Tensor:
        assert self._sent is not None
        hidden, rows, pending = self._sent
        self._sent = None
        sums, upload = self._backend.from_host(hidden)
        if pending:
            pending.receive(sums[:rows])
        self._after_layer()
        return upload()


class _Recorder:
    """Turns the model's exchanges into a program's actions, with the segments between them."""

    def __init__(self, backend: Backend, cut: Cut) -> None:
        self.program = StepProgram()
        self._backend = backend
        self._cut = cut
        self._sent: tuple[Tensor, Routing] | None = None

    def send(self, layer: int, hidden: Tensor, routing: Routing, outputs_only: bool) -> None:
        states, ids, weights = self._backend.to_host(
            "exchange", hidden, routing.ids, routing.weights
        )
        # Held until `receive`, so that no op takes their buffers: a failover sends them again.
        self._sent = hidden, routing
        self.end_segment()
        self.program.add_send(layer, states, ids, weights, outputs_only)

    def receive(self) -> Tensor:
        assert self._sent is not None
        sums, upload = self._backend.from_host(self._sent[0])
        self._sent = None
        self.end_segment()
        self.program.add_receive(sums)
        return upload()

    def end_segment(self) -> None:
        replay = self._cut()
        if isinstance(replay, Segment):
            self.program.add_segment(replay)
        elif replay:
            self.program.add_segment(PythonSegment(replay, self._backend.wait))


@dataclass(frozen=True, slots=True)
class _Graph:
    program: StepProgram
    logits: Floats


class GraphRunner:
    """Owns the model and the backend. Closing it frees both."""

    def __init__(self, model: Decoder, backend: Backend, fleet: Exchanger) -> None:
        self._model = model
        self._backend = backend
        self.use_fleet(fleet)
        self.eager_reason: str | None = None
        self.replays = 0  # steps that ran from a graph
        self._interrupt = Interrupt()
        self._graphs: dict[int | None, _Graph] = {}
        try:
            for bucket in backend.buckets:
                self._graphs[bucket] = self._capture(bucket)
        except CaptureError as error:
            self.drop_graphs(f"they cannot be captured: {error}")
        if backend.rehearsal_tokens:  # last, so that it meets the memory that is really left
            self._run_padding(backend.padding(backend.rehearsal_tokens))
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
        `between_layers` is called after an `interrupt`, and maybe at other times, always with no
        exchange in flight. It may raise to drop the step.
        """
        bucket = self._backend.bucket_for(batch) if self._graphs and not eagerly else None
        embedded = self._backend.load(batch, self._model.embed(batch.token_ids), bucket)
        tokens = len(batch.token_ids)
        outputs = len(batch.output_rows)
        on_start()
        if graph := self._graphs.get(bucket):
            graph.program.run(self._fleet, tokens, outputs, self._interrupt, between_layers)
            self.replays += 1
            return graph.logits[:outputs]
        experts = _EagerExperts(self._backend, self._fleet, tokens, outputs, between_layers)
        logits = self._forward(embedded, experts)
        self._backend.wait()
        return logits[:outputs]

    def interrupt(self) -> None:
        """Has `between_layers` called at the next chance. Any thread may call this."""
        self._interrupt.request()

    def use_fleet(self, fleet: Exchanger) -> None:
        # The native loop calls a native dispatcher directly, and any other exchanger in Python.
        self._fleet: Exchanger = fleet.dispatcher if isinstance(fleet, Fleet) else fleet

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

    def _forward(self, embedded: Tensor, experts: Experts) -> Floats:
        return self._backend.to_host("logits", self._model(self._backend.ops, experts, embedded))[0]

    def _run_padding(self, embedded: Tensor) -> None:
        self._forward(embedded, _EagerExperts(self._backend, self._fleet, 0, 0, lambda: None))

    def _capture(self, bucket: int) -> _Graph:
        embedded = self._backend.padding(bucket)
        with self._backend.capture(lambda: self._run_padding(embedded)) as cut:
            recorder = _Recorder(self._backend, cut)
            logits = self._forward(embedded, recorder)
            recorder.end_segment()
        return _Graph(recorder.program, logits)
