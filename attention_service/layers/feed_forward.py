"""The second half of a block: routed experts, with or without a shared one, or a dense network."""

from dataclasses import dataclass

from attention_service.layers.basic import Linear, Norm, project
from attention_service.layers.loader import Loader
from attention_service.ops import Experts, Ops, RouterSpec, Tensor, Weights
from moesplit._kernels import MAX_TOP_K
from moesplit.checkpoint import Checkpoint
from moesplit.expert_layers import ExpertLayer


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


@dataclass(frozen=True, slots=True)
class Mlp:
    gate_and_up: list[Linear]
    down: Linear
    share: Linear | None  # gives the logit of how much of the result is kept

    @classmethod
    def load(cls, loader: Loader, layer: int, suffix: str = "", gated: bool = False) -> "Mlp":
        name, hidden = f"blk.{layer}.ffn", loader.hidden
        width = loader.tensor(f"{name}_up{suffix}.weight", None, hidden).shape[0]
        return cls(
            [loader.linear(f"{name}_{role}{suffix}", width, hidden) for role in ("gate", "up")],
            loader.linear(f"{name}_down{suffix}", hidden, width),
            loader.linear(f"{name}_gate_inp{suffix}", 1, hidden) if gated else None,
        )

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        y = self.down(ops, ops.swiglu(*project(ops, x, *self.gate_and_up)))
        return ops.gate(y, self.share(ops, x)) if self.share else y


@dataclass(frozen=True, slots=True)
class Dense:
    norm: Norm
    mlp: Mlp

    def __call__(self, ops: Ops, experts: Experts, x: Tensor, outputs_only: bool) -> Tensor:
        return self.mlp(ops, self.norm(ops, x))


@dataclass(frozen=True, slots=True)
class Moe:
    layer: int
    norm: Norm
    scores: Linear
    router: Weights
    shared: Mlp | None

    def __call__(self, ops: Ops, experts: Experts, x: Tensor, outputs_only: bool) -> Tensor:
        h = self.norm(ops, x)
        experts.send(self.layer, h, ops.route(self.scores(ops, h), self.router), outputs_only)
        if not self.shared:
            return experts.receive()
        shared = self.shared(ops, h)  # overlaps the round trip
        return ops.add(experts.receive(), shared, 1.0)


def _router(loader: Loader, layer: int, experts: int, scoring: Scoring) -> RouterSpec:
    top_k, groups, used = (
        loader.checkpoint.size("expert_used_count"),
        scoring.groups,
        scoring.groups_used,
    )
    if experts % groups or used > groups:
        raise loader.checkpoint.error(f"cannot keep {used} of {groups} groups of {experts} experts")
    if top_k > (most := min(experts // groups * used, MAX_TOP_K)):
        raise loader.checkpoint.error(f"uses {top_k} experts a token; the most is {most}")
    bias = loader.optional_vector(f"blk.{layer}.exp_probs_b.bias", experts)
    return RouterSpec(
        experts, top_k, scoring.sigmoid, bias, groups, used, scoring.renormalize, scoring.scale
    )


def load_feed_forward(
    loader: Loader, layer: int, scoring: Scoring, norm: str = "ffn_norm", gated_shared: bool = False
) -> Dense | Moe:
    checkpoint, prefix = loader.checkpoint, f"blk.{layer}"
    first = loader.norm(f"{prefix}.{norm}", loader.hidden)
    if layer not in checkpoint.moe_layers:
        return Dense(first, Mlp.load(loader, layer))
    found = ExpertLayer.find(checkpoint, layer)
    loader.skip(found.names)
    experts = found.router.shape[0]
    shared = (
        gated_shared
        or checkpoint.count("expert_shared_count")
        or loader.has(f"{prefix}.ffn_up_shexp.weight")
    )
    return Moe(
        layer,
        first,
        loader.linear(f"{prefix}.ffn_gate_inp", experts, loader.hidden),
        loader.ops.load_router(_router(loader, layer, experts, scoring)),
        Mlp.load(loader, layer, "_shexp", gated_shared) if shared else None,
    )
