"""Gated DeltaNet: linear attention, whose whole past is a state of fixed size."""

from dataclasses import dataclass

import numpy as np

from attention_service.layers.basic import Linear, project
from attention_service.layers.loader import Loader
from attention_service.layers.step_context import StepContext
from attention_service.ops import DeltaSpec, Norm, Ops, Tensor, Update, Weights


def _spec(loader: Loader, prefix: str, tiled: bool) -> DeltaSpec:
    size = loader.checkpoint.size
    key_heads = size("ssm.group_count")
    key_dim = size("ssm.state_size")
    heads = size("ssm.time_step_rank")
    width = size("ssm.inner_size")
    if heads % key_heads or width % heads:
        raise loader.checkpoint.error(
            f"cannot share {width} values among {heads} recurrent heads with {key_heads} keys"
        )
    channels = 2 * key_heads * key_dim + width
    taps = loader.tensor(f"{prefix}.ssm_conv1d.weight", channels, size("ssm.conv_kernel"))
    biases = f"{prefix}.ssm_dt" + ".bias" * (not loader.has(f"{prefix}.ssm_dt"))
    return DeltaSpec(
        key_heads,
        key_dim,
        width // heads,
        tiled,
        np.ascontiguousarray(taps.floats().T),
        loader.tensor(f"{prefix}.ssm_a", heads).floats(),
        loader.tensor(biases, heads).floats(),
    )


def _inputs(loader: Loader, prefix: str, spec: DeltaSpec) -> list[Linear]:
    """Queries, keys, values, the output's gate, and the logits of rates and decays."""
    hidden = loader.hidden
    key_heads = spec.key_heads
    heads = spec.value_heads
    group = heads // key_heads
    keys = key_heads * spec.key_dim
    values = heads * spec.value_dim
    if loader.has(f"{prefix}.ssm_in.weight"):  # early files keep the checkpoint's own order
        sizes = [spec.key_dim] * 2 + [group * spec.value_dim] * 2
        maps = loader.linears(f"{prefix}.ssm_in", sizes, hidden, key_heads)
    elif loader.has(f"{prefix}.attn_qkv_gate.weight"):
        maps = loader.linears(f"{prefix}.attn_qkv_gate", [keys, keys, values, values], hidden)
    else:
        maps = loader.linears(f"{prefix}.attn_qkv", [keys, keys, values], hidden)
        maps.append(loader.linear(f"{prefix}.attn_gate", values, hidden))
    if loader.has(f"{prefix}.ssm_ba.weight"):
        return maps + loader.linears(f"{prefix}.ssm_ba", [group, group], hidden, key_heads)
    logits = {f"{prefix}.ssm_beta": heads, f"{prefix}.ssm_alpha": heads}
    return maps + loader.fused_or_not(f"{prefix}.ssm_beta_alpha", logits, hidden)


@dataclass(frozen=True, slots=True)
class DeltaNet:
    norm: Norm | None
    inputs: list[Linear]
    recurrence: Weights
    head_norm: Norm
    output: Linear
    sigmoid_gate: bool = False  # else SiLU

    @classmethod
    def load(cls, loader: Loader, layer: int, tiled: bool, has_norm: bool = True) -> "DeltaNet":
        prefix = f"blk.{layer}"
        spec = _spec(loader, prefix, tiled)
        return cls(
            loader.norm(f"{prefix}.attn_norm", loader.hidden) if has_norm else None,
            _inputs(loader, prefix, spec),
            loader.ops.new_recurrence(spec),
            loader.norm(f"{prefix}.ssm_norm", spec.value_dim),
            loader.linear(f"{prefix}.ssm_out", loader.hidden, spec.value_heads * spec.value_dim),
        )

    def __call__(self, ops: Ops, h: Tensor, context: StepContext) -> Update:
        q, k, v, gate, rates, decays = project(ops, h, *self.inputs)
        heads = ops.gated_delta(q, k, v, decays, rates, self.recurrence)
        if self.sigmoid_gate:
            heads = ops.activate("glu", gate, self.head_norm(ops, heads))
        else:
            heads = ops.gated_norm(heads, self.head_norm, gate)
        if context.outputs_only:
            heads = ops.select_outputs(heads)
        return Update(self.output.branch(ops, heads))
