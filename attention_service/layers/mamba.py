"""Mamba-2. In linear attention's terms, C is the query, B the key and x the value."""

from dataclasses import dataclass

import numpy as np

from attention_service.layers.basic import GroupedNorm, Linear, project
from attention_service.layers.loader import Loader
from attention_service.layers.step_context import StepContext
from attention_service.ops import DeltaSpec, Norm, Ops, Tensor, Update, Weights


@dataclass(frozen=True, slots=True)
class Mamba:
    norm: Norm
    inputs: list[Linear]  # the gate, x, B, C and the logits of the time steps
    recurrence: Weights
    group_norm: GroupedNorm
    output: Linear

    @classmethod
    def load(cls, loader: Loader, layer: int) -> "Mamba":
        name = f"blk.{layer}.ssm"
        width, state, groups, heads, count = (
            loader.checkpoint.size(f"ssm.{key}")
            for key in ("inner_size", "state_size", "group_count", "time_step_rank", "conv_kernel")
        )
        if width % heads or heads % groups:
            raise loader.checkpoint.error(
                f"cannot share {width} values among {heads} recurrent heads in {groups} groups"
            )
        keys = groups * state
        channels = width + 2 * keys
        order = np.concatenate(np.split(np.arange(channels), [width, width + keys])[::-1])
        taps = loader.tensor(f"{name}_conv1d.weight", channels, count).floats()
        tap_biases = loader.optional_vector(f"{name}_conv1d.bias", channels)
        spec = DeltaSpec(
            key_heads=groups,
            key_dim=state,
            value_dim=width // heads,
            tiled=False,
            taps=np.ascontiguousarray(taps[order].T),
            decay_scales=loader.vector(f"{name}_a", heads),
            decay_biases=loader.vector(f"{name}_dt.bias", heads),
            tap_biases=None if tap_biases is None else tap_biases[order],
            skips=loader.vector(f"{name}_d", heads),
        )
        return cls(
            loader.norm(f"blk.{layer}.attn_norm", loader.hidden),
            loader.linears(f"{name}_in", [width, width, keys, keys, heads], loader.hidden),
            loader.ops.new_recurrence(spec),
            loader.grouped_norm(f"{name}_norm", groups, width // groups),
            loader.linear(f"{name}_out", loader.hidden, width),
        )

    def __call__(self, ops: Ops, h: Tensor, context: StepContext) -> Update:
        gate, v, k, q, times = project(ops, h, *self.inputs)
        heads = ops.gated_delta(q, k, v, times, times, self.recurrence)
        heads = self.group_norm(ops, ops.activate("swiglu", gate, heads))
        if context.outputs_only:
            heads = ops.select_outputs(heads)
        return Update(self.output.branch(ops, heads))
