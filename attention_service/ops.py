"""The operations that a model family is written in.

Tensors are f32 [rows, width], with a row for each token of the step. They are opaque: no op reads a
value on the host, which is what lets the runner record a step once and replay it.
"""

from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from moesplit import tensors
from moesplit.arrays import Floats

Tensor: TypeAlias = Any
Weights: TypeAlias = Any  # what a `load_` method returned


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


@dataclass(frozen=True, slots=True)
class Routing:
    ids: Tensor  # int32 [rows, top_k]
    weights: Tensor  # [rows, top_k]


@dataclass(frozen=True, slots=True)
class Heads:
    """Heads with their norm and their rotation still to come, so that a backend can fuse those."""

    values: Tensor
    size: int
    norm: Weights | None = None
    epsilon: float = 0.0
    angles: Tensor | None = None
    adjacent: bool = False

    def finished(self, ops: "Ops") -> Tensor:
        x = self.values if self.norm is None else ops.rms_norm(self.values, self.norm, self.epsilon)
        return x if self.angles is None else ops.rope(x, self.angles, self.size, self.adjacent)


class Loading(Protocol):
    def load_matrix(self, tensor: tensors.Tensor, transposed: bool = False) -> Weights:
        """One matrix, or a stack with one for each head. `transposed` swaps rows and columns."""

    def load_vector(self, values: Floats) -> Weights: ...

    def load_router(self, spec: RouterSpec) -> Weights: ...

    def new_cache(self, kv_heads: int, head_dim: int) -> Weights:
        """One layer's KV pages."""

    def new_latent_cache(self, latent_dim: int, rotary_dim: int) -> Weights: ...


class Ops(Loading, Protocol):
    def rms_norm(self, x: Tensor, vector: Weights, epsilon: float) -> Tensor:
        """Normalises each run of as many values as the vector has: a whole row, or each head."""

    def project(self, x: Tensor, *matrices: Weights) -> list[Tensor]:
        """x times the transpose of each matrix."""

    def project_heads(self, x: Tensor, stack: Weights) -> Tensor:
        """Each head of x times the transpose of its own matrix."""

    def add_bias(self, x: Tensor, vector: Weights) -> Tensor: ...

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        """SiLU(gate) * up."""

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
    ) -> Tensor:
        """Stores k and v in their pages, then attends causally within each sequence.

        A token sees `window` positions, its own included, or all if that is 0. A head's sink is one
        more logit in its softmax, which is not scaled and has no value.
        """

    def latent_attention(
        self,
        q: Tensor,
        rotary_q: Heads,
        latent: Heads,
        rotary_k: Heads,
        cache: Weights,
        scale: float,
    ) -> Tensor:
        """The same, where all heads share the key (latent, rotary_k) and the value `latent`."""

    def route(self, logits: Tensor, router: Weights) -> Routing: ...


class Experts(Protocol):
    """The model's view of the expert nodes. Ops between the two calls overlap the round trip."""

    def send(self, layer: int, hidden: Tensor, routing: Routing, outputs_only: bool) -> None:
        """`outputs_only` says that the rows have been through `select_outputs`."""

    def receive(self) -> Tensor: ...
