"""The second half of a block: routed experts, with or without a shared one, or a dense network."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from attention_service.layers.basic import Linear, project
from attention_service.layers.loader import Loader
from attention_service.ops import (
    Activation,
    Branch,
    Experts,
    Norm,
    Ops,
    RouterSpec,
    Routing,
    Tensor,
    Update,
    Weights,
)
from moesplit._kernels import MAX_TOP_K
from moesplit.weights.checkpoint import Checkpoint
from moesplit.weights.expert_layers import ExpertLayer
from moesplit.weights.foreign_keys import refusal_of


@dataclass(frozen=True, slots=True)
class Scoring:
    """How a family's router turns logits into weights."""

    sigmoid: bool = False
    renormalize: bool = True
    scale: float = 1.0
    groups: int = 1
    groups_used: int = 1

    @classmethod
    def read(
        cls, checkpoint: Checkpoint, sigmoid: bool, groups: tuple[int, int] = (1, 1)
    ) -> "Scoring":
        """For families whose files record it. The arguments stand in for missing keys."""
        function = checkpoint.count("expert_gating_func")
        if function > 2:
            raise checkpoint.error(f"scores its experts with the unknown function {function}")
        if count := checkpoint.count("expert_group_count"):
            groups = count, checkpoint.count("expert_group_used_count") or count
        return cls(
            function == 2 if function else sigmoid,
            checkpoint.get(f"{checkpoint.architecture}.expert_weights_norm", bool, False),
            checkpoint.number("expert_weights_scale", 1.0),
            *groups,
        )

    def check_against(self, checkpoint: Checkpoint) -> None:
        """Most families have theirs fixed, so a file must not ask for another."""
        prefix = f"{checkpoint.architecture}.expert"
        functions = (0, 2) if self.sigmoid else (0, 1, 3)  # 3 is a softmax over the chosen
        if checkpoint.count("expert_gating_func") not in functions:
            raise checkpoint.error(refusal_of(f"{prefix}_gating_func"))
        if checkpoint.get(f"{prefix}_weights_norm", bool, self.renormalize) != self.renormalize:
            raise checkpoint.error(refusal_of(f"{prefix}_weights_norm"))


@dataclass(frozen=True, slots=True)
class Mlp:
    inputs: list[Linear]  # gate, up, and perhaps the logit of how much of the result is kept
    down: Linear
    activation: Activation = "swiglu"

    @classmethod
    def load(cls, loader: Loader, layer: int, suffix: str = "", gated: bool = False) -> "Mlp":
        name = f"blk.{layer}.ffn"
        hidden = loader.hidden
        width = loader.tensor(f"{name}_up{suffix}.weight", None, hidden).shape[0]
        inputs = [loader.linear(f"{name}_{role}{suffix}", width, hidden) for role in ("gate", "up")]
        if gated:
            inputs.append(loader.linear(f"{name}_gate_inp{suffix}", 1, hidden))
        return cls(inputs, loader.linear(f"{name}_down{suffix}", hidden, width))

    def __call__(self, ops: Ops, h: Tensor) -> Branch:
        gate, up, *share = project(ops, h, *self.inputs)
        y = self.down.branch(ops, ops.activate(self.activation, gate, up))
        return replace(y, gate=share[0]) if share else y


@dataclass(frozen=True, slots=True)
class Dense:
    norms: tuple[Norm]
    mlp: Mlp

    def __call__(
        self, ops: Ops, experts: Experts, inputs: list[Tensor], outputs_only: bool
    ) -> Callable[[], Update]:
        [h] = inputs
        return lambda: Update(self.mlp(ops, h))


@dataclass(frozen=True, slots=True)
class Router:
    scores: Linear
    rules: Weights

    @classmethod
    def load(cls, loader: Loader, layer: int, scoring: Scoring) -> "Router":
        checkpoint = loader.checkpoint
        groups = scoring.groups
        used = scoring.groups_used
        found = ExpertLayer.find(checkpoint, layer)
        scoring.check_against(checkpoint)
        top_k = checkpoint.size("expert_used_count")
        loader.skip(found.names)
        experts = found.router.shape[0]
        if experts % groups or used > groups:
            raise checkpoint.error(f"cannot keep {used} of {groups} groups of {experts} experts")
        most = min(experts // groups * used, MAX_TOP_K)
        if top_k > most:
            raise checkpoint.error(f"uses {top_k} experts a token; the most is {most}")
        spec = RouterSpec(
            experts,
            top_k,
            scoring.sigmoid,
            loader.optional_vector(f"blk.{layer}.exp_probs_b.bias", experts),
            groups,
            used,
            scoring.renormalize,
            scoring.scale,
            found.scales.floats() if found.scales else None,
        )
        scores = loader.linear(f"blk.{layer}.ffn_gate_inp", experts, loader.hidden)
        return cls(scores, loader.ops.load_router(spec))

    def __call__(self, ops: Ops, h: Tensor, for_experts: Tensor) -> tuple[Tensor, Routing]:
        """Chooses by h. Returns what the experts are sent."""
        logits = self.scores.branch(ops, h)
        return ops.route(for_experts, logits.values, self.rules, logits.bias)


@dataclass(frozen=True, slots=True)
class Moe:
    layer: int
    norms: tuple[Norm]
    router: Router
    shared: Mlp | None

    def __call__(
        self, ops: Ops, experts: Experts, inputs: list[Tensor], outputs_only: bool
    ) -> Callable[[], Update]:
        [h] = inputs
        experts.send(self.layer, *self.router(ops, h, h), outputs_only)
        shared = self.shared(ops, h) if self.shared else None  # overlaps the round trip
        return lambda: Update(Branch(experts.receive()), shared)


def load_feed_forward(
    loader: Loader, layer: int, scoring: Scoring, norm: str = "ffn_norm", gated_shared: bool = False
) -> Dense | Moe:
    checkpoint = loader.checkpoint
    prefix = f"blk.{layer}"
    norms = (loader.norm(f"{prefix}.{norm}", loader.hidden),)
    if layer not in checkpoint.moe_layers:
        return Dense(norms, Mlp.load(loader, layer))
    shared = (
        gated_shared
        or checkpoint.count("expert_shared_count")
        or loader.has(f"{prefix}.ffn_up_shexp.weight")
    )
    return Moe(
        layer,
        norms,
        Router.load(loader, layer, scoring),
        Mlp.load(loader, layer, "_shexp", gated_shared) if shared else None,
    )
