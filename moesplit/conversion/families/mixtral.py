"""Mixtral, and MiniMax-M2, which names its experts alike."""

from collections.abc import Iterator
from typing import ClassVar

from gguf import ExpertGatingFuncType, GGUFWriter

from moesplit.conversion.families.base import Family
from moesplit.conversion.plan import Planned, copied
from moesplit.conversion.shards import Shards


class Mixtral(Family):
    architecture = "llama"
    pre = "gpt-2"
    adjacent_rope = True
    defaults: ClassVar = {"rope_theta": 1e6, "rms_norm_eps": 1e-5}
    moe_name = "block_sparse_moe"
    expert_names = ("w1", "w3", "w2")

    def write_metadata(self, writer: GGUFWriter) -> None:
        super().write_metadata(writer)
        if window := self.config.count("sliding_window"):
            writer.add_sliding_window(window)


class MiniMaxM2(Family):
    architecture = "minimax-m2"
    pre = "minimax-m2"
    defaults: ClassVar = {"rope_theta": 5e6, "head_dim": 128}
    moe_name = Mixtral.moe_name
    expert_names = Mixtral.expert_names

    def write_metadata(self, writer: GGUFWriter) -> None:
        super().write_metadata(writer)
        writer.add_expert_gating_func(ExpertGatingFuncType.SIGMOID)

    def rotated_dims(self) -> int:
        share = self.config.size("rotary_dim", self.head_dim) / self.head_dim
        return int(self.head_dim * self.rope.get("partial_rotary_factor", float, share))

    def qk_norm_size(self, rows: int) -> int:
        return rows

    def plan_feed_forward(
        self, source: Shards, layer: int, new: str, old: str
    ) -> Iterator[Planned]:
        yield from super().plan_feed_forward(source, layer, new, old)
        bias = f"{old}.{self.moe_name}.e_score_correction_bias"
        yield copied(source, f"{new}.exp_probs_b.bias", bias, self.experts)
