"""The operations that a model family is written in.

Tensors are f32 [rows, width], with a row for each token of the step. They are opaque: no op reads a
value on the host, which is what lets the runner record a step once and replay it.

A GPU pays for every launch, so some ops do several things at once. Their arguments, such as `Heads`
and `Update`, say in terms of the simple ops what those are. A backend may run them just so.
"""

from collections.abc import Sequence
from typing import Protocol

from attention_service.ops.arguments import (
    UNGROUPED,
    Activation,
    Branch,
    DeltaSpec,
    Function,
    Grouping,
    Heads,
    Norm,
    Past,
    RouterSpec,
    Routing,
    Tensor,
    Update,
    Weights,
)
from attention_service.ops.past import PastOps
from attention_service.ops.streams import StreamOps
from moesplit.arrays import Floats
from moesplit.weights import tensors

__all__ = [
    "UNGROUPED",
    "Activation",
    "Branch",
    "DeltaSpec",
    "Experts",
    "Function",
    "Grouping",
    "Heads",
    "Loading",
    "Norm",
    "Ops",
    "Past",
    "RouterSpec",
    "Routing",
    "Tensor",
    "Update",
    "Weights",
]


class Loading(Protocol):
    def load_matrix(self, tensor: tensors.Tensor, transposed: bool = False) -> Weights:
        """One matrix, or a stack with one for each head. `transposed` swaps rows and columns."""

    def load_vector(self, values: Floats) -> Weights: ...

    def load_router(self, spec: RouterSpec) -> Weights: ...

    def new_cache(
        self, kv_heads: int, head_dim: int, window: int = 0, sparse: bool = False
    ) -> Weights:
        """One layer's KV pages. `attention` must be given the same window, and if they are
        `sparse`, a choice of keys."""

    def new_latent_cache(self, latent_dim: int, rotary_dim: int, sparse: bool = False) -> Weights:
        """The same, for `latent_attention`."""

    def new_key_cache(self, size: int) -> Weights:
        """An indexer's pages."""

    def new_entries(self, size: int, ratio: int) -> Weights:
        """Pages with one row for every `ratio` tokens. They are never q8."""

    def new_history(self, rows: int, width: int) -> Weights:
        """A sequence's latest rows, as a part of every recurrent state."""

    def new_recurrence(self, spec: DeltaSpec) -> Weights:
        """With its part of every recurrent state."""


class Ops(Loading, StreamOps, PastOps, Protocol):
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

    def activate(
        self,
        activation: Activation,
        gate: Tensor,
        up: Tensor,
        limits: tuple[float, float] = (0.0, 0.0),
    ) -> Tensor:
        """As in experts.proto. glu is sigmoid(gate) * up."""

    def gate(self, x: Tensor, logits: Tensor) -> Tensor:
        """Each row times the sigmoid of its one logit."""

    def add(self, x: Tensor, y: Tensor, scale: float) -> Tensor:
        """x + scale * y."""

    def select_outputs(self, x: Tensor) -> Tensor:
        """Keeps the rows of the tokens that need logits."""

    def rope_angles(self, frequencies: Weights, magnitude: float, lag: int = 0) -> Tensor:
        """Cosines, then sines, of (position - lag) * frequency, all times `magnitude`."""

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
        chosen: Tensor | None = None,
        grouping: Grouping = UNGROUPED,
    ) -> Tensor:
        """Stores k and v in their pages, then attends causally within each sequence.

        A token sees `window` positions, its own included, or all if that is 0. A head's sink is one
        more logit in its softmax, which is not scaled and has no value. The result is multiplied
        by sigmoid(gate). With a sparse cache, it sees only the groups that an indexer chose.
        """

    def latent_attention(
        self,
        q: Tensor,
        rotary_q: Heads | None,
        latent: Heads,
        rotary_k: Heads | None,
        cache: Weights,
        scale: float,
        chosen: Tensor | None = None,
        grouping: Grouping = UNGROUPED,
    ) -> Tensor:
        """The same, where all heads share the key (latent, rotary_k) and the value `latent`."""

    def store_keys(self, cache: Weights, *parts: Heads) -> None:
        """Only what attention or an indexer stores first, in a cache without a window."""

    def choose_keys(
        self, q: Heads, k: Heads, weights: Tensor, cache: Weights, top_k: int
    ) -> Tensor:
        """Stores k, then gives each token's best positions up to its own, before any filler.

        A key's score is the sum, over the heads of q, of weight * max(0, head · key). Ties go to
        the earlier key.
        """

    def choose_blocks(self, q: Heads, k: Heads, cache: Weights, top_k: int, block: int) -> Tensor:
        """The same for each head of q, among the blocks before a token's own.

        A block's score is the largest head · key in it.
        """

    def gated_delta(
        self, q: Tensor, k: Tensor, v: Tensor, decays: Tensor, rates: Tensor, recurrence: Weights
    ) -> Tensor:
        """Takes each sequence's state through its tokens, and keeps it where the batch says.

        q, k and v go through a causal convolution and SiLU. Heads of k are then scaled to a length
        of 1, and those of q to key_dim ** -0.5. For each value head:
            state *= exp(decay_scale * softplus(decay + decay_bias))
            state += k ⊗ (v - k · state) * sigmoid(rate)
        and the result is q · state. A bound makes the exponent bound * sigmoid(-decay_scale *
        (decay + decay_bias)). Mamba-2 scales no head and has no rates. It adds k ⊗ v times the
        softplus to the state, and skip * v to the result.
        """

    def route(
        self, hidden: Tensor, logits: Tensor, router: Weights, logit_bias: Weights | None = None
    ) -> tuple[Tensor, Routing]:
        """What the experts are sent: `hidden` as it is, and the choice that the logits give.

        A backend may return a copy of `hidden` that lies just before the ids and the weights, so
        that one transfer takes all three.
        """

    def route_as_given(self, logits: Tensor, router: Weights, ids: Tensor) -> Routing:
        """The logits only weigh these experts, whose ids are floats."""


class Experts(Protocol):
    """The model's view of the expert nodes. Ops between the two calls overlap the round trip."""

    def send(self, layer: int, hidden: Tensor, routing: Routing, outputs_only: bool) -> None:
        """`outputs_only` says that the rows have been through `select_outputs`."""

    def receive(self) -> Tensor: ...
