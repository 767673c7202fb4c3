"""The operations that a model family is written in.

Tensors are f32 [rows, width], with a row for each token of the step. They are opaque: no op reads a
value on the host, which is what lets the runner record a step once and replay it.

A GPU pays for every launch, so some ops do several things at once. Their arguments, such as `Heads`
and `Update`, say in terms of the simple ops what those are. A backend may run them just so.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias

from moesplit.arrays import Floats
from moesplit.weights import tensors

Tensor: TypeAlias = Any
Weights: TypeAlias = Any  # what a `load_` method returned
Activation: TypeAlias = Literal["swiglu", "geglu", "glu"]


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


@dataclass(frozen=True, slots=True)
class DeltaSpec:
    key_heads: int
    key_dim: int
    value_dim: int
    tiled: bool  # value heads take the key heads in turn, and not in runs
    taps: Floats  # [taps, channels of the queries, keys and values], the oldest first
    decay_scales: Floats  # [value heads], negative
    decay_biases: Floats

    @property
    def value_heads(self) -> int:
        return len(self.decay_scales)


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

    def added_to(self, ops: "Ops", x: Tensor, scale: float, stream_scale: float) -> Tensor:
        y = self.first.finished(ops)
        if self.second:
            y = ops.add(y, self.second.finished(ops), 1.0)
        if self.norm:
            y = self.norm(ops, y)
        x = ops.add(x, y, scale)
        return x if stream_scale == 1 else ops.scale(x, stream_scale)


class Loading(Protocol):
    def load_matrix(self, tensor: tensors.Tensor, transposed: bool = False) -> Weights:
        """One matrix, or a stack with one for each head. `transposed` swaps rows and columns."""

    def load_vector(self, values: Floats) -> Weights: ...

    def load_router(self, spec: RouterSpec) -> Weights: ...

    def new_cache(self, kv_heads: int, head_dim: int, window: int = 0) -> Weights:
        """One layer's KV pages. `attention` must be given the same window."""

    def new_latent_cache(self, latent_dim: int, rotary_dim: int, sparse: bool = False) -> Weights:
        """`sparse` says that it will be read at chosen positions."""

    def new_key_cache(self, size: int) -> Weights:
        """An indexer's pages."""

    def new_recurrence(self, spec: DeltaSpec) -> Weights:
        """With its part of every recurrent state."""


class Ops(Loading, Protocol):
    def rms_norm(self, x: Tensor, vector: Weights, epsilon: float) -> Tensor:
        """Normalises each run of as many values as the vector has: a whole row, or each head."""

    def gated_norm(self, x: Tensor, norm: Norm, gate: Tensor) -> Tensor:
        """The norm of x, times SiLU(gate)."""

    def add_norm(
        self, x: Tensor, update: Update, norms: Sequence[Norm], scale: float, stream_scale: float
    ) -> tuple[Tensor, list[Tensor]]:
        """(x + scale * update) * stream_scale, and each norm of that. All are of whole rows."""

    def project(self, x: Tensor, *matrices: Weights) -> list[Tensor]:
        """x times the transpose of each matrix."""

    def project_heads(self, x: Tensor, stack: Weights) -> Tensor:
        """Each head of x times the transpose of its own matrix."""

    def add_bias(self, x: Tensor, vector: Weights) -> Tensor: ...

    def center(self, x: Tensor) -> Tensor:
        """Each row less its mean."""

    def scale(self, x: Tensor, factor: float) -> Tensor: ...

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        """cap * tanh(x / cap)."""

    def activate(self, activation: Activation, gate: Tensor, up: Tensor) -> Tensor:
        """up times SiLU(gate), GELU(gate) in its tanh form, or sigmoid(gate)."""

    def gate(self, x: Tensor, logits: Tensor) -> Tensor:
        """Each row times the sigmoid of its one logit."""

    def add(self, x: Tensor, y: Tensor, scale: float) -> Tensor:
        """x + scale * y."""

    def select_outputs(self, x: Tensor) -> Tensor:
        """Keeps the rows of the tokens that need logits."""

    def rope_angles(self, frequencies: Weights, magnitude: float) -> Tensor:
        """Cosines, then sines, of each position times the frequencies, all times `magnitude`."""

    def rope(self, x: Tensor, angles: Tensor, head_dim: int, adjacent: bool) -> Tensor:
        """Rotates the first n pairs of each head: (2i, 2i + 1) if adjacent, else (i, i + n)."""

    def attention(
        self,
        q: Heads,
        k: Heads,
        v: Heads,
        cache: Weights,
        scale: float,
        window: int,
        sinks: Weights | None,
        gate: Tensor | None = None,
    ) -> Tensor:
        """Stores k and v in their pages, then attends causally within each sequence.

        A token sees `window` positions, its own included, or all if that is 0. A head's sink is one
        more logit in its softmax, which is not scaled and has no value. The result is multiplied
        by sigmoid(gate).
        """

    def latent_attention(
        self,
        q: Tensor,
        rotary_q: Heads,
        latent: Heads,
        rotary_k: Heads,
        cache: Weights,
        scale: float,
        chosen: Tensor | None = None,
    ) -> Tensor:
        """The same, where all heads share the key (latent, rotary_k) and the value `latent`.

        With a sparse cache, a token sees only the positions that `choose_keys` gave it.
        """

    def choose_keys(
        self, q: Heads, k: Heads, weights: Tensor, cache: Weights, top_k: int
    ) -> Tensor:
        """Stores k, then gives each token's best positions up to its own, before any filler.

        A key's score is the sum, over the heads of q, of weight * max(0, head · key). Ties go to
        the earlier key.
        """

    def gated_delta(
        self, q: Tensor, k: Tensor, v: Tensor, decays: Tensor, rates: Tensor, recurrence: Weights
    ) -> Tensor:
        """Takes each sequence's state through its tokens, and keeps it where the batch says.

        q, k and v go through a causal convolution and SiLU. Heads of k are then scaled to a length
        of 1, and those of q to key_dim ** -0.5. For each value head:
            state *= exp(decay_scale * softplus(decay + decay_bias))
            state += k ⊗ (v - k · state) * sigmoid(rate)
        and the result is q · state.
        """

    def route(
        self, hidden: Tensor, logits: Tensor, router: Weights, logit_bias: Weights | None = None
    ) -> tuple[Tensor, Routing]:
        """What the experts are sent: `hidden` as it is, and the choice that the logits give.

        A backend may return a copy of `hidden` that lies just before the ids and the weights, so
        that one transfer takes all three.
        """


class Experts(Protocol):
    """The model's view of the expert nodes. Ops between the two calls overlap the round trip."""

    def send(self, layer: int, hidden: Tensor, routing: Routing, outputs_only: bool) -> None:
        """`outputs_only` says that the rows have been through `select_outputs`."""

    def receive(self) -> Tensor: ...
