"""The native backend's ops, each of which records its work in a graph."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from attention_service.batch import Limits
from attention_service.memory.matrix_types import transposed_type
from attention_service.ops import (
    UNGROUPED,
    Activation,
    DeltaSpec,
    Function,
    Grouping,
    Heads,
    Norm,
    Past,
    RouterSpec,
    Routing,
    Update,
)
from moesplit import _kernels
from moesplit._kernels import DeltaLayer, Entries, Graph, History, KvCache, Matrix, Router, Tensor
from moesplit.arrays import Floats
from moesplit.host.cpu import Cpu
from moesplit.weights import tensors


def _fields(spec: RouterSpec | DeltaSpec) -> dict[str, Any]:
    """Arrays become flat lists, and missing ones empty."""
    return {
        name: [] if value is None else value.ravel().tolist() if np.ndim(value) else value
        for name, value in asdict(spec).items()
    }


def _native(grouping: Grouping) -> _kernels.Grouping:
    return _kernels.Grouping(grouping.size, grouping.keeps_own, grouping.choosers)


def _pair(rows: Past) -> tuple[Tensor, History]:
    return rows.values, rows.history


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

    def new_history(self, rows: int, width: int) -> History:
        history = History(self._limits.stored_states, rows, width)
        self.states.parts.append(history.blocks())
        return history

    def new_entries(self, size: int, ratio: int) -> Entries:
        entries = Entries(self._limits.pages, size, ratio)
        self.pages.parts.append(entries.blocks())
        return entries

    def new_cache(
        self, kv_heads: int, head_dim: int, window: int = 0, sparse: bool = False
    ) -> KvCache:
        return self._new_cache(kv_heads, head_dim, None, sparse, window)

    def new_latent_cache(self, latent_dim: int, rotary_dim: int, sparse: bool = False) -> KvCache:
        return self._new_cache(1, latent_dim, rotary_dim, sparse)

    def new_key_cache(self, size: int) -> KvCache:
        """A page of latents holds only keys, in two parts."""
        return self._new_cache(1, size // 2, size - size // 2)

    def _new_cache(
        self,
        heads: int,
        head_dim: int,
        rotary_dim: int | None,
        sparse: bool = False,
        window: int = 0,
    ) -> KvCache:
        limits = self._limits
        pages = limits.pages_for(window)
        cache = KvCache(
            pages,
            heads,
            head_dim,
            rotary_dim or 0,
            limits.kv_type == "q8",
            sparse,
            latent=rotary_dim is not None,
        )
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

    def activate(
        self,
        activation: Activation,
        gate: Tensor,
        up: Tensor,
        limits: tuple[float, float] = (0.0, 0.0),
    ) -> Tensor:
        gating = _kernels.Gating(_kernels.Activation[activation.upper()], *limits)
        return self._graph.activate(gating, gate, up)

    def gate(self, x: Tensor, logits: Tensor) -> Tensor:
        return self._graph.gate(x, logits)

    def add(self, x: Tensor, y: Tensor, scale: float) -> Tensor:
        return self._graph.add_scaled(x, y, scale)

    def select_outputs(self, x: Tensor) -> Tensor:
        return self._graph.select_outputs(x)

    def rope_angles(self, frequencies: Floats, magnitude: float, lag: int = 0) -> Tensor:
        return self._graph.rope_angles(frequencies.tolist(), magnitude, lag)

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
        chosen: Tensor | None = None,
        grouping: Grouping = UNGROUPED,
    ) -> Tensor:
        logits = [] if sinks is None else sinks.tolist()
        heads = self._graph.attend(
            q.finished(self),
            k.finished(self),
            v.finished(self),
            cache,
            scale,
            window,
            logits,
            chosen,
            _native(grouping),
        )
        return heads if gate is None else self.activate("glu", gate, heads)

    def latent_attention(
        self,
        q: Tensor,
        rotary_q: Heads | None,
        latent: Heads,
        rotary_k: Heads | None,
        cache: KvCache,
        scale: float,
        chosen: Tensor | None = None,
        grouping: Grouping = UNGROUPED,
    ) -> Tensor:
        turned, keys = (heads.finished(self) if heads else None for heads in (rotary_q, rotary_k))
        latents = latent.finished(self)
        return self._graph.attend_latents(
            q, turned, latents, keys, cache, scale, chosen, _native(grouping)
        )

    def store_keys(self, cache: KvCache, *parts: Heads) -> None:
        self._graph.store_keys(self.join(*(part.finished(self) for part in parts)), cache)

    def choose_keys(
        self, q: Heads, k: Heads, weights: Tensor, cache: KvCache, top_k: int
    ) -> Tensor:
        return self._graph.choose_keys(q.finished(self), k.finished(self), weights, cache, top_k)

    def choose_blocks(self, q: Heads, k: Heads, cache: KvCache, top_k: int, block: int) -> Tensor:
        return self._graph.choose_blocks(q.finished(self), k.finished(self), cache, top_k, block)

    def gated_delta(
        self, q: Tensor, k: Tensor, v: Tensor, decays: Tensor, rates: Tensor, recurrence: DeltaLayer
    ) -> Tensor:
        return self._graph.gated_delta(q, k, v, decays, rates, recurrence)

    def route(
        self, hidden: Tensor, logits: Tensor, router: Router, logit_bias: Floats | None = None
    ) -> tuple[Tensor, Routing]:
        if logit_bias is not None:
            logits = self.add_bias(logits, logit_bias)
        return hidden, Routing(*self._graph.route(logits, router, None))

    def route_as_given(self, logits: Tensor, router: Router, ids: Tensor) -> Routing:
        return Routing(*self._graph.route(logits, router, ids))

    def columns(self, x: Tensor, first: int, count: int) -> Tensor:
        return self._graph.columns(x, first, count)

    def join(self, *parts: Tensor) -> Tensor:
        return self._graph.join(parts)

    def weigh(self, x: Tensor, vector: Floats) -> Tensor:
        return self._graph.weigh(x, vector.tolist())

    def apply(self, function: Function, x: Tensor, factor: float = 1.0) -> Tensor:
        return self._graph.apply(_kernels.Function[function.upper()], x, factor)

    def dots(self, x: Tensor, y: Tensor | None, size: int) -> Tensor:
        return self._graph.dots(x, y, size)

    def mix(self, x: Tensor, weights: Tensor | None, streams: int) -> Tensor:
        return self._graph.mix(x, weights, streams)

    def sinkhorn(
        self, logits: Tensor, streams: int, iterations: int, epsilon: float
    ) -> list[Tensor]:
        return self._graph.sinkhorn(logits, streams, iterations, epsilon)

    def remember(self, rows: Past) -> None:
        self._graph.remember(_pair(rows))

    def convolve(self, rows: Past, taps: Floats, dilation: int) -> Tensor:
        return self._graph.convolve(_pair(rows), taps.tolist(), dilation)

    def pool(
        self, values: Past, logits: Past | None, biases: Floats | None, ratio: int, overlaps: bool
    ) -> Tensor:
        listed = [] if biases is None else biases.tolist()
        return self._graph.pool(
            _pair(values), _pair(logits) if logits else None, listed, ratio, overlaps
        )

    def previous_rows(self, rows: Past) -> Tensor:
        return self._graph.previous_rows(_pair(rows))

    def previous_entries(self, entries: Entries) -> Tensor:
        return self._graph.previous_entries(entries)

    def store_entries(self, x: Tensor, entries: Entries) -> None:
        self._graph.store_entries(x, entries)

    def choose_entries(
        self, q: Tensor, weights: Tensor | None, entries: Entries, top_k: int
    ) -> Tensor:
        return self._graph.choose_entries(q, weights, entries, top_k)

    def compressed_attention(
        self,
        q: Tensor,
        recent: Past,
        entries: Entries | None,
        chosen: Tensor | None,
        scale: float,
        sinks: Floats,
    ) -> Tensor:
        return self._graph.attend_compressed(
            q, _pair(recent), entries, chosen, scale, sinks.tolist()
        )
