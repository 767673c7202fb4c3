"""The second half of a block: routed experts, with or without a shared one, or a dense network."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import cast

from attention_service.layers.basic import Linear, project
from attention_service.layers.loader import Loader
from attention_service.layers.router import Router, Scoring
from attention_service.layers.step_context import StepContext
from attention_service.ops import Activation, Branch, Experts, Norm, Ops, Tensor, Update
from moesplit.weights.gating import Gating


@dataclass(frozen=True, slots=True)
class Mlp:
    inputs: list[Linear]  # any gate, up, and perhaps the logit of how much of the result is kept
    down: Linear
    gating: Gating

    @classmethod
    def load(cls, loader: Loader, layer: int, suffix: str = "", gated: bool = False) -> "Mlp":
        name = f"blk.{layer}.ffn"
        hidden = loader.hidden
        gating = Gating.read(loader.checkpoint, layer, is_routed=False)
        width = loader.tensor(f"{name}_up{suffix}.weight", None, hidden).shape[0]
        roles = ("gate", "up") if gating.has_gate else ("up",)
        inputs = [loader.linear(f"{name}_{role}{suffix}", width, hidden) for role in roles]
        if gated:
            inputs.append(loader.linear(f"{name}_gate_inp{suffix}", 1, hidden))
        return cls(inputs, loader.linear(f"{name}_down{suffix}", hidden, width), gating)

    def __call__(self, ops: Ops, h: Tensor) -> Branch:
        parts = project(ops, h, *self.inputs)
        gate, up, *share = parts if self.gating.has_gate else [parts[0], *parts]
        activation = cast(Activation, self.gating.activation.name.lower())
        y = self.down.branch(ops, ops.activate(activation, gate, up, self.gating.limits))
        return replace(y, gate=share[0]) if share else y


@dataclass(frozen=True, slots=True)
class Dense:
    norms: tuple[Norm, ...]
    mlp: Mlp

    def __call__(
        self, ops: Ops, experts: Experts, inputs: list[Tensor], context: StepContext
    ) -> Callable[[], Update]:
        [h] = inputs
        return lambda: Update(self.mlp(ops, h))


@dataclass(frozen=True, slots=True)
class _Latent:
    """The way to and from experts that are narrower than the hidden state."""

    down: Linear
    norm: Norm | None  # of their weighted sum
    up: Linear

    @classmethod
    def load(cls, loader: Loader, layer: int) -> "_Latent | None":
        width = loader.checkpoint.expert_hidden
        for name in (f"blk.{layer}.ffn_routed", f"blk.{layer}.ffn_latent"):
            if loader.has(f"{name}_down.weight"):
                return cls(
                    loader.linear(f"{name}_down", width, loader.hidden),
                    loader.norm(f"{name}_norm", width)
                    if loader.has(f"{name}_norm.weight")
                    else None,
                    loader.linear(f"{name}_up", loader.hidden, width),
                )
        if width != loader.hidden:
            raise loader.checkpoint.error(
                f"lacks the tensors that lead to its experts in layer {layer}"
            )
        return None


@dataclass(frozen=True, slots=True)
class Moe:
    layer: int
    norms: tuple[Norm, ...]
    router: Router
    shared: Mlp | None
    latent: _Latent | None

    def __call__(
        self, ops: Ops, experts: Experts, inputs: list[Tensor], context: StepContext
    ) -> Callable[[], Update]:
        [h] = inputs
        for_experts = self.latent.down(ops, h) if self.latent else h
        experts.send(self.layer, *self.router(ops, h, for_experts, context), context.outputs_only)
        shared = self.shared(ops, h) if self.shared else None  # overlaps the round trip
        return lambda: Update(self._widened(ops, experts.receive()), shared)

    def _widened(self, ops: Ops, sums: Tensor) -> Branch:
        if not self.latent:
            return Branch(sums)
        norm = self.latent.norm
        return self.latent.up.branch(ops, norm(ops, sums) if norm else sums)


def load_feed_forward(
    loader: Loader,
    layer: int,
    scoring: Scoring,
    norm: str | None = "ffn_norm",
    gated_shared: bool = False,
) -> Dense | Moe:
    checkpoint = loader.checkpoint
    prefix = f"blk.{layer}"
    norms = (loader.norm(f"{prefix}.{norm}", loader.hidden),) if norm else ()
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
        _Latent.load(loader, layer),
    )
