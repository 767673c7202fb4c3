"""gpt-oss, whose checkpoints interleave gate and up, and hold experts in MXFP4 or transposed."""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter
from numpy.typing import NDArray

from moesplit.conversion.families.base import Family
from moesplit.conversion.plan import Planned, as_mxfp4, copied, linear, transposed
from moesplit.conversion.shards import Shards

_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}


class GptOss(Family):
    architecture = "gpt-oss"
    pre = "gpt-4o"
    ffn_norm = "post_attention_norm"
    defaults: ClassVar = {
        "rope_theta": 150000.0,
        "rope_parameters": _YARN,
        "rms_norm_eps": 1e-5,
        "head_dim": 64,
        "sliding_window": 128,
    }
    fixed: ClassVar = {"swiglu_limit": (7.0,), "swiglu_alpha": (1.702,)}
    rounds_yarn_bounds = False

    def write_metadata(self, writer: GGUFWriter) -> None:
        super().write_metadata(writer)
        kinds = ("sliding_attention", "full_attention")
        self.config.require("layer_types", [kinds[layer % 2] for layer in range(self.layers)])
        writer.add_sliding_window(self.config.size("sliding_window"))

    def plan_attention(self, source: Shards, new: str, old: str) -> Iterator[Planned]:
        yield from super().plan_attention(source, new, old)
        yield copied(source, f"{new}_sinks.weight", f"{old}.sinks", self.heads)

    def plan_feed_forward(
        self, source: Shards, layer: int, new: str, old: str
    ) -> Iterator[Planned]:
        experts = self.experts
        width = self.width
        hidden = self.hidden
        yield from linear(source, f"{new}.ffn_gate_inp", f"{old}.mlp.router", experts, hidden)
        gate_up = f"{old}.mlp.experts.gate_up_proj"
        down = f"{old}.mlp.experts.down_proj"
        weights = _weights(source, gate_up, experts, 2 * width, hidden)
        biases = copied(source, "", f"{gate_up}_bias", experts, 2 * width)
        for parity, role in enumerate(("gate", "up")):
            yield from _every_other(weights, biases, f"{new}.ffn_{role}_exps", parity)
        yield replace(
            _weights(source, down, experts, hidden, width), name=f"{new}.ffn_down_exps.weight"
        )
        yield copied(source, f"{new}.ffn_down_exps.bias", f"{down}_bias", experts, hidden)


def _every_other(weights: Planned, biases: Planned, name: str, parity: int) -> Iterator[Planned]:
    experts, rows, columns = weights.shape
    yield replace(
        weights,
        name=f"{name}.weight",
        shape=(experts, rows // 2, columns),
        read=lambda e, a, b: weights.read(e, 2 * a, 2 * b)[parity::2],
    )
    yield Planned(
        f"{name}.bias", (experts, rows // 2), lambda m, a, b: biases.read(m, a, b)[:, parity::2]
    )


def _weights(source: Shards, name: str, experts: int, rows: int, columns: int) -> Planned:
    shape = (experts, rows, columns)
    blocks = columns // 32
    if f"{name}_blocks" not in source:
        return transposed(source, "", name, *shape)
    source.claim(f"{name}_blocks", (experts, rows, blocks, 16), as_bytes=True)
    source.claim(f"{name}_scales", (experts, rows, blocks), as_bytes=True)

    def read(expert: int, first: int, end: int) -> NDArray[np.uint8]:
        first = expert * rows + first
        end = expert * rows + end
        pairs = source.raw(f"{name}_blocks", first * blocks, end * blocks)
        return as_mxfp4(pairs, source.raw(f"{name}_scales", first, end))

    return Planned("", shape, read, encoded=GGMLQuantizationType.MXFP4)
