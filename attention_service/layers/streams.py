"""Hyper-connections: several residual streams, which each branch reads and writes by weights."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from attention_service.layers.basic import GroupedNorm, Linear, project
from attention_service.layers.loader import Loader
from attention_service.layers.ngrams import NgramLayer
from attention_service.layers.residuals import Carried, through
from attention_service.layers.step_context import StepContext
from attention_service.ops import Norm, Ops, Tensor, Update, Weights

_MOST_STREAMS, _MOST_ITERATIONS = 16, 256


def stream_count(loader: Loader) -> int:
    count = loader.checkpoint.size("hyper_connection.count")
    if count > _MOST_STREAMS:
        raise loader.checkpoint.error(f"has {count} residual streams; the most is {_MOST_STREAMS}")
    return count


def _written(
    ops: Ops, carried: Carried, update: Update | None, streams: int, scale: float
) -> Tensor:
    """`carried` is the streams, the weights to write by, and perhaps those to carry over by."""
    if update is None:
        return carried[0]
    x, writes, *carries = carried
    if carries:
        x = ops.mix(x, carries[0], streams)
    return ops.add(x, ops.mix(update.finished(ops), writes, 1), scale)


@dataclass(frozen=True, slots=True)
class GatedStreams:
    """Qwen's: a branch reads the mean of the normalised streams, through a gate of low rank."""

    streams: int
    norm: GroupedNorm
    down: list[Linear]  # to the gate's rank and, unless it is the last, to the weights to write by
    up: Linear
    ngrams: NgramLayer | None

    @classmethod
    def load(
        cls, loader: Loader, name: str, writes: bool = True, ngrams: NgramLayer | None = None
    ) -> "GatedStreams":
        streams = stream_count(loader)
        rank = loader.checkpoint.size("hyper_connection.low_rank")
        width = streams * loader.hidden
        sizes = {f"{name}_down": rank} | ({f"{name}_inject": streams} if writes else {})
        return cls(
            streams,
            loader.grouped_norm(f"{name}_norm", streams, loader.hidden),
            loader.fused_or_not(f"{name}_down_inject", sizes, width),
            loader.linear(f"{name}_up", width, rank),
            ngrams,
        )

    def __call__(
        self,
        ops: Ops,
        carried: Carried,
        update: Update | None,
        norms: Sequence[Norm],
        context: StepContext,
    ) -> tuple[Carried, list[Tensor]]:
        x = _written(ops, carried, update, self.streams, 2.0)
        if self.ngrams:
            x = self.ngrams(ops, x, context)
        normalized = self.norm(ops, x)
        low, *logits = project(ops, normalized, *self.down)
        gate = self.up(ops, ops.apply("silu", low, 1 / self.streams))
        h = ops.mix(ops.activate("glu", gate, normalized), None, self.streams)
        writes = [ops.apply("sigmoid", each, 1 / self.streams) for each in logits]
        return [x, *writes], through(ops, h, norms)


@dataclass(frozen=True, slots=True)
class _Logits:
    norm: Norm
    linear: Linear
    scales: Weights
    biases: Weights

    @classmethod
    def load(cls, loader: Loader, name: str, parts: list[int]) -> "_Logits":
        width = stream_count(loader) * loader.hidden
        scales = loader.vector(f"{name}_scale.weight", len(parts))
        return cls(
            loader.plain_norm(width),
            loader.linear(f"{name}_fn", sum(parts), width),
            loader.ops.load_vector(np.repeat(scales, parts)),
            loader.ops.load_vector(loader.vector(f"{name}_base.weight", sum(parts))),
        )

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.add_bias(
            ops.weigh(self.linear(ops, self.norm(ops, x)), self.scales), self.biases
        )


@dataclass(frozen=True, slots=True)
class SinkhornStreams:
    """DeepSeek's: the streams also pass through a doubly stochastic matrix."""

    streams: int
    logits: _Logits
    iterations: int
    epsilon: float

    @classmethod
    def load_block(cls, loader: Loader, layer: int) -> list["SinkhornStreams"]:
        checkpoint = loader.checkpoint
        streams = stream_count(loader)
        iterations = checkpoint.size("hyper_connection.sinkhorn_iterations")
        if iterations > _MOST_ITERATIONS:
            raise checkpoint.error(
                f"has {iterations} Sinkhorn iterations; the most is {_MOST_ITERATIONS}"
            )
        epsilon = checkpoint.number("hyper_connection.epsilon")
        parts = [streams, streams, streams**2]
        return [
            cls(streams, _Logits.load(loader, f"blk.{layer}.hc_{half}", parts), iterations, epsilon)
            for half in ("attn", "ffn")
        ]

    def __call__(
        self,
        ops: Ops,
        carried: Carried,
        update: Update | None,
        norms: Sequence[Norm],
        context: StepContext,
    ) -> tuple[Carried, list[Tensor]]:
        x = _written(ops, carried, update, self.streams, 1.0)
        reads, *others = ops.sinkhorn(
            self.logits(ops, x), self.streams, self.iterations, self.epsilon
        )
        return [x, *others], through(ops, ops.mix(x, reads, self.streams), norms)


@dataclass(frozen=True, slots=True)
class LastRead:
    """Ends Sinkhorn streams, with weights of its own or else with their mean."""

    streams: int
    logits: _Logits | None = None
    epsilons: Weights | None = None

    @classmethod
    def load(cls, loader: Loader, name: str) -> "LastRead":
        streams = stream_count(loader)
        epsilon = loader.checkpoint.number("hyper_connection.epsilon")
        epsilons = loader.ops.load_vector(np.full(streams, epsilon, np.float32))
        return cls(streams, _Logits.load(loader, name, [streams]), epsilons)

    def __call__(
        self,
        ops: Ops,
        carried: Carried,
        update: Update | None,
        norms: Sequence[Norm],
        context: StepContext,
    ) -> tuple[Carried, list[Tensor]]:
        x = _written(ops, carried, update, self.streams, 1.0)
        reads = None
        if self.logits:
            reads = ops.add_bias(ops.apply("sigmoid", self.logits(ops, x)), self.epsilons)
        return [x], through(ops, ops.mix(x, reads, self.streams), norms)
