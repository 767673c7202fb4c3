"""Gemma 4's MoE: experts beside a dense network, and a norm after every part as well as before.

Most layers have a window. The others have larger heads, their own RoPE, and values made from keys.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from attention_service.layers.attention import Attention, head_size
from attention_service.layers.decoder import Decoder
from attention_service.layers.feed_forward import Mlp
from attention_service.layers.loader import Loader
from attention_service.layers.residuals import Sum
from attention_service.layers.rope import Rope
from attention_service.layers.router import Router, Scoring
from attention_service.layers.step_context import StepContext
from attention_service.ops import Branch, Experts, Norm, Ops, Tensor, Update

_USUAL_CAP = 30.0
_NORMS_BEFORE = ("pre_ffw_norm_2", "ffn_norm")
_NORMS_AFTER = ("post_ffw_norm_1", "post_ffw_norm_2", "post_ffw_norm")


@dataclass(frozen=True, slots=True)
class _FeedForward:
    layer: int
    norms: list[Norm]  # before the router, the experts and the dense network
    router: Router
    mlp: Mlp
    after_mlp: Norm
    after_experts: Norm
    after_both: Norm

    @classmethod
    def load(cls, loader: Loader, layer: int) -> "_FeedForward":
        hidden = loader.hidden
        prefix = f"blk.{layer}"
        scale = loader.tensor(f"{prefix}.ffn_gate_inp.scale", hidden).floats()
        router_norm = loader.norm_of(scale * np.float32(hidden**-0.5))
        return cls(
            layer,
            [router_norm, *(loader.norm(f"{prefix}.{name}", hidden) for name in _NORMS_BEFORE)],
            Router.load(loader, layer, Scoring()),
            Mlp.load(loader, layer),
            *(loader.norm(f"{prefix}.{name}", hidden) for name in _NORMS_AFTER),
        )

    def __call__(
        self, ops: Ops, experts: Experts, inputs: list[Tensor], context: StepContext
    ) -> Callable[[], Update]:
        for_router, for_experts, for_mlp = inputs
        experts.send(
            self.layer, *self.router(ops, for_router, for_experts, context), context.outputs_only
        )
        dense = replace(self.mlp(ops, for_mlp), norm=self.after_mlp)
        return lambda: Update(
            dense, Branch(experts.receive(), norm=self.after_experts), self.after_both
        )


def _attention(loader: Loader, layer: int, has_window: bool) -> Attention:
    checkpoint = loader.checkpoint
    size = head_size(checkpoint, "_swa" * has_window)
    plain = Attention.load(
        loader,
        layer,
        size=size,
        qk_norm="head",
        scale=1.0,
        window=checkpoint.size("attention.sliding_window") * has_window,
        keys_as_values=not loader.has(f"blk.{layer}.attn_v.weight"),
    )
    return replace(
        plain,
        rope=int(has_window),
        value_norm=loader.plain_norm(size),
        output_norm=loader.norm(f"blk.{layer}.post_attention_norm", loader.hidden),
    )


def _ropes(loader: Loader) -> list[Rope]:
    checkpoint = loader.checkpoint
    whole = Rope.read(checkpoint, head_size(checkpoint))
    # Huge divisors stop the pairs that the model does not rotate.
    divisors = loader.tensor("rope_freqs.weight", len(whole.frequencies)).floats()
    if not (divisors > 1e-20).all():
        raise checkpoint.error("has a value in rope_freqs.weight that is not positive")
    frequencies = np.where(divisors > 1e20, np.float32(0), whole.frequencies / divisors)
    return [
        replace(whole, frequencies=frequencies),
        Rope.read(checkpoint, head_size(checkpoint, "_swa"), suffix="_swa"),
    ]


def load(loader: Loader) -> Decoder:
    checkpoint = loader.checkpoint
    cap_key = "final_logit_softcapping"
    checkpoint.assume(f"gemma4.{cap_key}", f"logits capped at {_USUAL_CAP:g}")
    is_capped = checkpoint.get(f"gemma4.{cap_key}", float, _USUAL_CAP) != 0
    windows = checkpoint.switches("attention.sliding_window_pattern")
    blocks = [
        (_attention(loader, layer, windows[layer]), _FeedForward.load(loader, layer))
        for layer in checkpoint.layers
    ]
    junctions = [Sum()]
    for layer in checkpoint.layers:
        scale = loader.optional_vector(f"blk.{layer}.layer_output_scale.weight", 1)
        junctions += [Sum(), Sum(stream_scale=1.0 if scale is None else scale.item())]
    return replace(
        Decoder.load(loader, blocks, _ropes(loader), junctions, embedding_scale=loader.hidden**0.5),
        logit_cap=checkpoint.number(cap_key, _USUAL_CAP) if is_capped else 0.0,
    )
