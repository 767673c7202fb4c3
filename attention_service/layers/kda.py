"""Kimi Delta Attention: Gated DeltaNet with a decay for each channel of the keys."""

import math
from dataclasses import dataclass

import numpy as np

from attention_service.layers.basic import Linear, project
from attention_service.layers.loader import Loader
from attention_service.layers.step_context import StepContext
from attention_service.ops import DeltaSpec, Norm, Ops, Tensor, Update, Weights


def is_kda(loader: Loader, layer: int) -> bool:
    return not loader.checkpoint.count("attention.head_count_kv", 1, layer)


def _spec(loader: Loader, prefix: str, heads: int, size: int) -> DeltaSpec:
    checkpoint = loader.checkpoint
    count = checkpoint.size("ssm.conv_kernel")
    taps = [
        loader.vector(f"{prefix}.ssm_conv1d_{role}.weight", heads * size * count) for role in "qkv"
    ]
    bound = checkpoint.get(f"{checkpoint.architecture}.kda.gate_lower_bound", float, -math.inf)
    if not bound < 0:
        raise checkpoint.error(f"has {bound} for kda.gate_lower_bound, which must be negative")
    return DeltaSpec(
        key_heads=heads,
        key_dim=size,
        value_dim=size,
        tiled=False,
        taps=np.ascontiguousarray(np.concatenate(taps).reshape(-1, count).T),
        decay_scales=loader.vector(f"{prefix}.ssm_a", heads),
        decay_biases=loader.vector(f"{prefix}.ssm_dt.bias", heads * size),
        decay_bound=bound if math.isfinite(bound) else 0.0,
    )


@dataclass(frozen=True, slots=True)
class Kda:
    norm: Norm
    inputs: list[Linear]  # queries, keys, values, and the logits of rates, decays and the gate
    decay_up: Linear
    gate_up: Linear | None  # if the gate has a low rank too
    recurrence: Weights
    head_norm: Norm
    output: Linear

    @classmethod
    def load(cls, loader: Loader, layer: int) -> "Kda":
        prefix = f"blk.{layer}"
        hidden = loader.hidden
        size = loader.checkpoint.size("kda.head_dim")
        heads = loader.tensor(f"{prefix}.ssm_beta.weight", None, hidden).shape[0]
        width = heads * size
        inputs = [
            *loader.fused_or_not(
                f"{prefix}.attn_qkv", {f"{prefix}.attn_{role}": width for role in "qkv"}, hidden
            ),
            loader.linear(f"{prefix}.ssm_beta", heads, hidden),
            loader.linear(f"{prefix}.ssm_f_a", size, hidden),
        ]
        gate_up = None
        if loader.has(f"{prefix}.ssm_g.weight"):
            inputs.append(loader.linear(f"{prefix}.ssm_g", width, hidden))
        else:
            inputs.append(loader.linear(f"{prefix}.ssm_g_a", size, hidden))
            gate_up = loader.linear(f"{prefix}.ssm_g_b", width, size)
        return cls(
            loader.norm(f"{prefix}.attn_norm", hidden),
            inputs,
            loader.linear(f"{prefix}.ssm_f_b", width, size),
            gate_up,
            loader.ops.new_recurrence(_spec(loader, prefix, heads, size)),
            loader.norm(f"{prefix}.ssm_norm", size),
            loader.linear(f"{prefix}.attn_output", hidden, width),
        )

    def __call__(self, ops: Ops, h: Tensor, context: StepContext) -> Update:
        q, k, v, rates, decays, gate = project(ops, h, *self.inputs)
        heads = ops.gated_delta(q, k, v, self.decay_up(ops, decays), rates, self.recurrence)
        if self.gate_up:
            gate = self.gate_up(ops, gate)
        heads = ops.activate("glu", gate, self.head_norm(ops, heads))
        if context.outputs_only:
            heads = ops.select_outputs(heads)
        return Update(self.output.branch(ops, heads))
