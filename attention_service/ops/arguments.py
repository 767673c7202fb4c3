"""What the ops take and give."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from moesplit.arrays import Floats

if TYPE_CHECKING:
    from attention_service.ops import Ops

Tensor: TypeAlias = Any
Weights: TypeAlias = Any  # what a `load_` method returned
Activation: TypeAlias = Literal[
    "swiglu", "geglu", "glu", "clamped_swiglu", "limited_swiglu", "situ", "squared_relu"
]
Function: TypeAlias = Literal["sigmoid", "silu", "signed_root", "softmax"]


@dataclass(frozen=True, slots=True)
class RouterSpec:
    experts: int
    top_k: int
    sigmoid: bool = False  # else softmax
    bias: Floats | None = None  # added to the scores for the choice alone
    groups: int = 1  # of consecutive experts
    groups_used: int = 1
    renormalize: bool = True
    scale: float = 1.0
    expert_scales: Floats | None = None  # a last factor on each one's weight
    root_softplus: bool = False  # scores are the root of softplus instead


@dataclass(frozen=True, slots=True)
class DeltaSpec:
    key_heads: int
    key_dim: int
    value_dim: int
    tiled: bool  # value heads take the key heads in turn, and not in runs
    taps: Floats  # [taps, channels of the queries, keys and values], the oldest first
    decay_scales: Floats  # [value heads], negative
    decay_biases: Floats  # [value heads], or with a decay for each channel, [value heads * key_dim]
    decay_bound: float = 0.0  # negative, if the logarithm of a channel's decay has one
    tap_biases: Floats | None = None
    skips: Floats | None = None  # [value heads]. They make it Mamba-2

    @property
    def decays_by_channel(self) -> bool:
        return len(self.decay_biases) > self.value_heads

    @property
    def value_heads(self) -> int:
        return len(self.decay_scales)


@dataclass(frozen=True, slots=True)
class Grouping:
    """A choice is among whole groups of positions. A token also sees all after the last."""

    size: int = 1
    keeps_own: bool = False  # a token's own group is no candidate, even if it is whole
    choosers: int = 1  # one choice serves all KV heads, or each has its own


UNGROUPED = Grouping()


@dataclass(frozen=True, slots=True)
class Past:
    """The step's rows of a tensor, and the history that holds each sequence's earlier ones."""

    values: Tensor
    history: Weights


@dataclass(frozen=True, slots=True)
class Routing:
    ids: Tensor  # int32 [rows, top_k]
    weights: Tensor  # [rows, top_k]


@dataclass(frozen=True, slots=True)
class Norm:
    vector: Weights
    epsilon: float

    def __call__(self, ops: "Ops", x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.vector, self.epsilon)


@dataclass(frozen=True, slots=True)
class Heads:
    """Heads with their bias, their norm and their rotation still to come."""

    values: Tensor
    size: int
    norm: Weights | None = None
    epsilon: float = 0.0
    angles: Tensor | None = None
    adjacent: bool = False
    bias: Weights | None = None
    norm_bias: Weights | None = None  # makes the norm a LayerNorm, for a single head

    def finished(self, ops: "Ops") -> Tensor:
        x = self.values if self.bias is None else ops.add_bias(self.values, self.bias)
        if self.norm_bias is not None:
            x = ops.add_bias(ops.rms_norm(ops.center(x), self.norm, self.epsilon), self.norm_bias)
        elif self.norm is not None:
            x = ops.rms_norm(x, self.norm, self.epsilon)
        return x if self.angles is None else ops.rope(x, self.angles, self.size, self.adjacent)


@dataclass(frozen=True, slots=True)
class Branch:
    """A network's output, with its bias, its gate and its norm still to come."""

    values: Tensor
    bias: Weights | None = None
    gate: Tensor | None = None  # one logit for each row
    norm: Norm | None = None

    def finished(self, ops: "Ops") -> Tensor:
        y = self.values if self.bias is None else ops.add_bias(self.values, self.bias)
        if self.gate is not None:
            y = ops.gate(y, self.gate)
        return self.norm(ops, y) if self.norm else y


@dataclass(frozen=True, slots=True)
class Update:
    """What half of a block adds to the residual stream: one branch, or the sum of two."""

    first: Branch
    second: Branch | None = None
    norm: Norm | None = None  # of the sum

    def finished(self, ops: "Ops") -> Tensor:
        y = self.first.finished(ops)
        if self.second:
            y = ops.add(y, self.second.finished(ops), 1.0)
        return self.norm(ops, y) if self.norm else y

    def added_to(self, ops: "Ops", x: Tensor, scale: float, stream_scale: float) -> Tensor:
        x = ops.add(x, self.finished(ops), scale)
        return x if stream_scale == 1 else ops.scale(x, stream_scale)
