"""The graph runner: captures a step once, cut at every exchange, and replays it in one call."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from attention_service.backends.base import (
    Action,
    Backend,
    CaptureError,
    DeviceExperts,
    Exchanger,
    StaleWeights,
)
from attention_service.batch import StepBatch
from attention_service.fleet.fleet import Fleet
from attention_service.layers.decoder import Decoder
from attention_service.ops import Experts, Ops, Tensor
from attention_service.runner.exchanges import EagerTrips, RecordedTrips, StepExperts
from moesplit._kernels import Interrupt, StepProgram, run_in_turns
from moesplit.arrays import Floats

log = logging.getLogger(__name__)

_Pass: TypeAlias = Callable[[Ops, Experts, Tensor], Tensor]  # from the inputs to the logits


@dataclass(frozen=True, slots=True)
class _Graph:
    program: StepProgram
    logits: Floats


class GraphRunner:
    """Owns the model and the backend. Closing it frees both, and the experts on the device."""

    def __init__(
        self,
        model: Decoder,
        backend: Backend,
        fleet: Exchanger,
        device_experts: DeviceExperts | None = None,
    ) -> None:
        self._model = model
        self._device_experts = device_experts
        self._backend = backend
        self.use_fleet(fleet)
        self.eager_reason: str | None = None
        self.replays = 0  # steps that ran from a graph
        self._interrupt = Interrupt()
        self._graphs: dict[int | None, _Graph] = {}
        self._draft_graphs: dict[int | None, _Graph] = {}
        self._twin: tuple[Backend, _Graph | None] | None = None
        try:
            for bucket in backend.buckets:
                self._graphs[bucket] = self._capture(model, backend, bucket)
            for bucket in backend.buckets if model.prediction else ():
                self._draft_graphs[bucket] = self._capture(model.draft, backend, bucket)
        except CaptureError as error:
            self.drop_graphs(f"they cannot be captured: {error}")
        if backend.rehearsal_tokens:  # last, so that it meets the memory that is really left
            self._run_padding(model, backend.padding(backend.rehearsal_tokens))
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
        `between_layers` is called after an `interrupt`, and maybe at other times. It may raise to
        drop the step.
        """
        bucket = self._backend.bucket_for(batch) if self._graphs and not eagerly else None
        embedded, fleet = self._load(batch, bucket)
        on_start()
        if graph := self._graphs.get(bucket):
            outputs = len(batch.output_rows)
            graph.program.run(fleet, len(batch.token_ids), outputs, self._interrupt, between_layers)
            self.replays += 1
            return graph.logits[:outputs]
        logits = self._run_streamed(batch, embedded, between_layers)
        if logits is None:
            return self._run_eagerly(self._model, batch, embedded, fleet, between_layers)
        return logits

    def draft(self, batch: StepBatch) -> Floats:
        """As `step`, through the prediction block alone. Each chunk is one token, and an output."""
        bucket = self._backend.bucket_for(batch) if self._draft_graphs else None
        embedded, fleet = self._load(batch, bucket)
        tokens = len(batch.token_ids)
        if graph := self._draft_graphs.get(bucket):
            graph.program.run(fleet, tokens, tokens, Interrupt(), lambda: None)
            return graph.logits[:tokens]
        return self._run_eagerly(self._model.draft, batch, embedded, fleet, lambda: None)

    def can_halve(self, batch: StepBatch) -> bool:
        """Halves must not cost it its graph, or its streaming."""
        device = self._device_experts
        if len(batch.token_ids) < 2 or (device and (device.holds_all or device.streams(batch))):
            return False
        if batch.horizons() is not None:  # the cut might go through an image
            return False
        has_graph = bool(self._graphs and self._backend.bucket_for(batch))
        return not has_graph or self._second_lane()[1] is not None

    def step_in_halves(
        self,
        batch: StepBatch,
        spare_state: int,
        on_start: Action = lambda: None,
        between_layers: Action = lambda: None,
    ) -> Floats:
        """As `step`. One half is in attention while the other is at the nodes."""
        halves = batch.halves(spare_state)
        twin, twin_graph = self._second_lane()
        second_embedded = twin.load(halves[1], self._model.embed(halves[1]), None)
        first_embedded, first_fleet = self._load(halves[0], None)
        device = self._device_experts
        second_fleet = device.second_half(halves[1], self._fleet) if device else self._fleet
        on_start()
        if twin_graph:
            graph = self._graphs[self._backend.bucket_for(batch)]
            first, second = ((len(half.token_ids), len(half.output_rows)) for half in halves)
            run_in_turns(
                (graph.program, first_fleet, *first),
                (twin_graph.program, second_fleet, *second),
                self._interrupt,
                between_layers,
            )
            self.replays += 1
            logits = graph.logits, twin_graph.logits
        else:
            *_, logits = zip(
                self._stages(self._backend, halves[0], first_embedded, first_fleet, between_layers),
                self._stages(twin, halves[1], second_embedded, second_fleet, between_layers),
                strict=True,
            )
            twin.wait()
        outputs = [each[: len(half.output_rows)] for each, half in zip(logits, halves, strict=True)]
        return np.concatenate(outputs)

    def launch(self, batch: StepBatch) -> Floats:
        """As `step`, with the padding and the launches of its graph, but made one by one."""
        embedded, fleet = self._load(batch, self._backend.bucket_for(batch))
        return self._run_eagerly(self._model, batch, embedded, fleet, lambda: None)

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
        self._draft_graphs.clear()

    def close(self) -> None:
        self._graphs.clear()
        self._draft_graphs.clear()
        self._twin = None
        if self._device_experts:
            self._device_experts.close()
        del self._model, self._device_experts
        self._backend.close()

    def _forward(self, run: _Pass, embedded: Tensor, experts: Experts) -> Floats:
        return self._backend.to_host("logits", run(self._backend.ops, experts, embedded))[0]

    def _load(self, batch: StepBatch, bucket: int | None) -> tuple[Tensor, Exchanger]:
        embedded = self._backend.load(batch, self._model.embed(batch), bucket)
        # Second, so that the step's own uploads are ahead of the fills.
        device = self._device_experts
        return embedded, device.start_step(batch, self._fleet) if device else self._fleet

    def _run_streamed(
        self, batch: StepBatch, embedded: Tensor, after_layer: Action
    ) -> Floats | None:
        """None for a step that has to run without streaming."""
        device = self._device_experts
        experts = device.streamed_step(batch, self._backend, after_layer) if device else None
        if experts is None:
            return None
        try:
            logits = self._forward(self._model, embedded, experts)
            experts.finish()
        except StaleWeights as error:
            log.warning("a step runs again without streaming, since %s", error)
            return None
        return logits[: len(batch.output_rows)]

    def _run_eagerly(
        self, run: _Pass, batch: StepBatch, embedded: Tensor, fleet: Exchanger, after_layer: Action
    ) -> Floats:
        outputs = len(batch.output_rows)
        trips = EagerTrips(self._backend, fleet, len(batch.token_ids), outputs)
        experts = StepExperts(self._backend, trips, self._device_experts, after_layer)
        logits = self._forward(run, embedded, experts)
        self._backend.wait()
        return logits[:outputs]

    def _run_padding(self, run: _Pass, embedded: Tensor) -> None:
        trips = EagerTrips(self._backend, self._fleet, 0, 0)
        self._forward(run, embedded, StepExperts(self._backend, trips, self._device_experts))

    def _stages(
        self,
        backend: Backend,
        batch: StepBatch,
        embedded: Tensor,
        fleet: Exchanger,
        after_layer: Action,
    ) -> Iterator[Any]:
        """Those of the model, with the logits on their way to the host."""
        trips = EagerTrips(backend, fleet, len(batch.token_ids), len(batch.output_rows))
        experts = StepExperts(backend, trips, self._device_experts, after_layer)
        backend.resume()
        for logits in self._model.stages(backend.ops, experts, embedded):
            yield None if logits is None else backend.to_host("logits", logits)[0]
            backend.resume()

    def _second_lane(self) -> tuple[Backend, _Graph | None]:
        if self._twin is None:
            twin = self._backend.twin()
            self._twin = (
                twin,
                self._capture(self._model, twin, twin.buckets[0]) if twin.buckets else None,
            )
        return self._twin

    def _capture(self, run: _Pass, backend: Backend, bucket: int) -> _Graph:
        embedded = backend.padding(bucket)
        with backend.capture(lambda: self._run_padding(run, embedded)) as cut:
            trips = RecordedTrips(backend, cut)
            experts = StepExperts(backend, trips, self._device_experts)
            [logits] = backend.to_host("logits", run(backend.ops, experts, embedded))
            trips.end_segment()
        return _Graph(trips.program, logits)
