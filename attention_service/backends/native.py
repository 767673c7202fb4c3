"""The native backend: C++ kernels on the CPU.

Ops are only ever recorded. The token count is data, so one graph serves every step unpadded.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from attention_service.backends.base import Action, Cut
from attention_service.batch import Limits, SequenceMemory, StepBatch
from attention_service.memory.footprint import ModelFootprint
from attention_service.memory.matrix_types import transposed_type
from attention_service.ops import Activation, DeltaSpec, Heads, Norm, RouterSpec, Routing, Update
from moesplit import _kernels
from moesplit._kernels import DeltaLayer, Graph, KvCache, Matrix, Router, Tensor
from moesplit.arrays import Floats
from moesplit.host.cpu import Cpu
from moesplit.weights import tensors


def _fields(spec: RouterSpec | DeltaSpec) -> dict[str, Any]:
    """Arrays become flat lists, and missing ones empty."""
    return {
        name: [] if value is None else value.ravel().tolist() if np.ndim(value) else value
        for name, value in asdict(spec).items()
    }


class NativeBlocks:
    def __init__(self) -> None:
        self.parts: list[NDArray[np.uint8]] = []  # each has a row for each block

    @property
    def nbytes(self) -> int:
        return sum(part.shape[1] for part in self.parts)

    def copy(self, source: int, target: int) -> None:
        for part in self.parts:
            part[target] = part[source]

    def read(self, index: int) -> memoryview:
        return np.concatenate([part[index] for part in self.parts]).data

    def write(self, index: int, data: memoryview) -> None:
        rest = np.frombuffer(data, np.uint8)
        for part in self.parts:
            part[index] = rest[: part.shape[1]]
            rest = rest[part.shape[1] :]


class NativeOps:
    def __init__(self, cpu: Cpu, graph: Graph, limits: Limits) -> None:
        self._cpu, self._graph, self._limits = cpu, graph, limits
        self.pages = NativeBlocks()
        self.windows = NativeBlocks()
        self.states = NativeBlocks()

    def load_matrix(self, tensor: tensors.Tensor, transposed: bool = False) -> Matrix:
        if not transposed:
            return self._cpu.repack(tensor)
        values = np.ascontiguousarray(tensor.floats().swapaxes(-1, -2))
        tensor.release()
        kind = transposed_type(tensor)
        data = gguf.quantize(values, gguf.GGMLQuantizationType[kind]).view(np.uint8)
        return self._cpu.matrix(kind, data, *values.shape)

    def load_vector(self, values: Floats) -> Floats:
        return values

    def load_router(self, spec: RouterSpec) -> Router:
        return Router(**_fields(spec))

    def new_recurrence(self, spec: DeltaSpec) -> DeltaLayer:
        layer = DeltaLayer(self._limits.stored_states, **_fields(spec))
        self.states.parts.append(layer.blocks())
        return layer

    def new_cache(self, kv_heads: int, head_dim: int, window: int = 0) -> KvCache:
        return self._new_cache(kv_heads, head_dim, 0, window=window)

    def new_latent_cache(self, latent_dim: int, rotary_dim: int, sparse: bool = False) -> KvCache:
        return self._new_cache(1, latent_dim, rotary_dim, sparse)

    def new_key_cache(self, size: int) -> KvCache:
        """A page of latents holds only keys, in two parts."""
        return self._new_cache(1, size // 2, size - size // 2)

    def _new_cache(
        self, heads: int, head_dim: int, rotary_dim: int, sparse: bool = False, window: int = 0
    ) -> KvCache:
        limits = self._limits
        pages = limits.pages_for(window)
        cache = KvCache(pages, heads, head_dim, rotary_dim, limits.kv_type == "q8", sparse)
        blocks = self.pages if pages == limits.pages else self.windows
        blocks.parts.append(cache.blocks())
        return cache

    def rms_norm(self, x: Tensor, vector: Floats, epsilon: float) -> Tensor:
        return self._graph.rms_norm(x, vector.tolist(), epsilon)

    def gated_norm(self, x: Tensor, norm: Norm, gate: Tensor) -> Tensor:
        return self.activate("swiglu", gate, norm(self, x))

    def add_norm(
        self, x: Tensor, update: Update, norms: Sequence[Norm], scale: float, stream_scale: float
    ) -> tuple[Tensor, list[Tensor]]:
        x = update.added_to(self, x, scale, stream_scale)
        return x, [norm(self, x) for norm in norms]

    def project(self, x: Tensor, *matrices: Matrix) -> list[Tensor]:
        return self._graph.project(x, matrices)

    def project_heads(self, x: Tensor, stack: Matrix) -> Tensor:
        return self._graph.project_heads(x, stack)

    def add_bias(self, x: Tensor, vector: Floats) -> Tensor:
        return self._graph.add_bias(x, vector.tolist())

    def center(self, x: Tensor) -> Tensor:
        return self._graph.center(x)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return self._graph.scale(x, factor)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return self._graph.soft_cap(x, cap)

    def activate(self, activation: Activation, gate: Tensor, up: Tensor) -> Tensor:
        return self._graph.activate(_kernels.Activation[activation.upper()], gate, up)

    def gate(self, x: Tensor, logits: Tensor) -> Tensor:
        return self._graph.gate(x, logits)

    def add(self, x: Tensor, y: Tensor, scale: float) -> Tensor:
        return self._graph.add_scaled(x, y, scale)

    def select_outputs(self, x: Tensor) -> Tensor:
        return self._graph.select_outputs(x)

    def rope_angles(self, frequencies: Floats, magnitude: float) -> Tensor:
        return self._graph.rope_angles(frequencies.tolist(), magnitude)

    def rope(self, x: Tensor, angles: Tensor, head_dim: int, adjacent: bool) -> Tensor:
        return self._graph.rope(x, angles, head_dim, adjacent)

    def attention(
        self,
        q: Heads,
        k: Heads,
        v: Heads,
        cache: KvCache,
        scale: float,
        window: int,
        sinks: Floats | None,
        gate: Tensor | None = None,
    ) -> Tensor:
        logits = [] if sinks is None else sinks.tolist()
        heads = self._graph.attend(
            q.finished(self), k.finished(self), v.finished(self), cache, scale, window, logits
        )
        return heads if gate is None else self.activate("glu", gate, heads)

    def latent_attention(
        self,
        q: Tensor,
        rotary_q: Heads,
        latent: Heads,
        rotary_k: Heads,
        cache: KvCache,
        scale: float,
        chosen: Tensor | None = None,
    ) -> Tensor:
        turned, latents, keys = (heads.finished(self) for heads in (rotary_q, latent, rotary_k))
        return self._graph.attend_latents(q, turned, latents, keys, cache, scale, chosen)

    def choose_keys(
        self, q: Heads, k: Heads, weights: Tensor, cache: KvCache, top_k: int
    ) -> Tensor:
        return self._graph.choose_keys(q.finished(self), k.finished(self), weights, cache, top_k)

    def gated_delta(
        self, q: Tensor, k: Tensor, v: Tensor, decays: Tensor, rates: Tensor, recurrence: DeltaLayer
    ) -> Tensor:
        return self._graph.gated_delta(q, k, v, decays, rates, recurrence)

    def route(
        self, hidden: Tensor, logits: Tensor, router: Router, logit_bias: Floats | None = None
    ) -> tuple[Tensor, Routing]:
        if logit_bias is not None:
            logits = self.add_bias(logits, logit_bias)
        return hidden, Routing(*self._graph.route(logits, router))


class NativeBackend:
    def __init__(self, cpu: Cpu, limits: Limits, hidden_size: int) -> None:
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
        self._embedded = self._graph.empty(hidden_size, False)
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
    is_host = True

    def free_bytes(self) -> None:
        return None

    def weight_bytes(self, footprint: ModelFootprint) -> int:
        return footprint.weight_bytes

    def start(self, limits: Limits, hidden_size: int) -> NativeBackend:
        return NativeBackend(Cpu.start(self.threads), limits, hidden_size)
