"""The operations that a model family is written in.

Tensors are f32 [rows, width], with a row for each token of the step. They are opaque: no op reads a
value on the host, which is what lets the runner record a step once and replay it.
"""

from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from moesplit import checkpoint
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


class Ops(Protocol):
    def load_matrix(self, tensor: checkpoint.Tensor) -> Weights: ...

    def load_vector(self, values: Floats) -> Weights: ...

    def load_router(self, spec: RouterSpec) -> Weights: ...

    def new_cache(self, kv_heads: int, head_dim: int) -> Weights:
        """One layer's KV pages."""

    def rms_norm(self, x: Tensor, vector: Weights, epsilon: float) -> Tensor:
        """Normalises each run of as many values as the vector has: a whole row, or each head."""

    def project(self, x: Tensor, *matrices: Weights) -> list[Tensor]:
        """x times the transpose of each matrix."""

    def add(self, x: Tensor, y: Tensor, scale: float) -> Tensor:
        """x + scale * y."""

    def select_outputs(self, x: Tensor) -> Tensor:
        """Keeps the rows of the tokens that need logits."""

    def rope_angles(self, frequencies: Weights) -> Tensor:
        """Cosines, then sines, of each token's position times the frequencies."""

    def rope(self, x: Tensor, angles: Tensor, adjacent: bool) -> Tensor:
        """Rotates each head's pairs: (2i, 2i + 1) if adjacent, else (i, i + head_dim / 2)."""

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, cache: Weights, scale: float, window: int
    ) -> Tensor:
        """Stores k and v in their pages, then attends causally within each sequence.

        A token sees `window` positions, its own included, or all if that is 0.
        """

    def route(self, logits: Tensor, router: Weights) -> Routing: ...


class Experts(Protocol):
    """The model's view of the expert nodes. Ops between the two calls overlap the round trip."""

    def send(self, layer: int, hidden: Tensor, routing: Routing, outputs_only: bool) -> None:
        """`outputs_only` says that the rows have been through `select_outputs`."""

    def receive(self) -> Tensor: ...
