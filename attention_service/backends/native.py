"""The native backend: C++ kernels on the CPU.

Ops are only ever recorded. The token count is data, so one graph serves every step unpadded.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attention_service.backends.base import Action, Cut
from attention_service.backends.native_ops import NativeOps
from attention_service.batch import Limits, SequenceMemory, StepBatch
from attention_service.memory.footprint import ModelFootprint
from moesplit._kernels import Graph, Tensor
from moesplit.arrays import Floats
from moesplit.host.cpu import Cpu


class NativeBackend:
    def __init__(self, cpu: Cpu, limits: Limits, input_width: int) -> None:
        self._cpu = cpu
        self._limits = limits
        self._graph = Graph(
            cpu.native,
            limits.step_tokens,
            limits.outputs,
            limits.pages,
            limits.stored_states,
            limits.window_pages,
        )
        self._embedded = self._graph.empty(input_width, False)
        self._embedded_view = self._graph.view(self._embedded)
        self.ops = NativeOps(cpu, self._graph, limits)
        self.buckets, self.rehearsal_tokens = [limits.step_tokens], 0

    def bucket_for(self, batch: StepBatch) -> int:
        return self.buckets[0]

    def padding(self, tokens: int) -> Tensor:
        return self._embedded

    def load(self, batch: StepBatch, embedded: Floats, bucket: int | None) -> Tensor:
        self._graph.load(
            *(batch.positions, batch.seq_starts, batch.page_table, batch.output_rows),
            *(batch.state_reads, batch.state_writes, batch.window_table),
        )
        if (horizons := batch.horizons()) is not None:
            self._graph.set_horizons(horizons)
        self._embedded_view[: len(embedded)] = embedded
        return self._embedded

    @contextmanager
    def capture(self, warm_up: Action) -> Iterator[Cut]:
        def cut() -> Action | None:
            segment = self._graph.cut()
            return None if segment.empty else segment

        yield cut

    def to_host(self, name: str, *tensors: Tensor) -> list[NDArray[Any]]:
        return [self._graph.view(x).view(np.int32 if x.is_integer else np.float32) for x in tensors]

    def from_host(self, like: Tensor) -> tuple[Floats, Callable[[], Tensor]]:
        tensor = self._graph.empty(like.width, like.per_output)
        return self._graph.view(tensor), lambda: tensor

    def memory(self) -> SequenceMemory:
        ops = self.ops
        return SequenceMemory(
            f"native {self._cpu.isa} {self._limits.kv_type}", ops.pages, ops.windows, ops.states
        )

    def twin(self) -> "NativeBackend":
        limits = replace(self._limits, step_tokens=max(1, self._limits.step_tokens // 2))
        return NativeBackend(self._cpu, limits, self._embedded.width)

    def resume(self) -> None:
        """Each has a graph of its own."""

    def wait(self) -> None:
        """A segment has run when its call returns."""

    def adopt_thread(self) -> None:
        self._cpu.adopt_thread()

    def close(self) -> None:
        del self.ops, self._graph, self._embedded, self._embedded_view, self._cpu

    def __str__(self) -> str:
        return f"the native backend ({self._cpu})"


@dataclass(frozen=True, slots=True)
class NativeDevice:
    threads: int | None
    name = "cpu"
    is_host = True

    def free_bytes(self) -> None:
        return None

    def weight_bytes(self, footprint: ModelFootprint) -> int:
        return footprint.weight_bytes

    def start(self, limits: Limits, input_width: int) -> NativeBackend:
        return NativeBackend(Cpu.start(self.threads), limits, input_width)
