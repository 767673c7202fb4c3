"""Granite 3 MoE, with or without a shared expert."""

from collections.abc import Iterator

from gguf import GGUFWriter

from moesplit.conversion.families.base import Family
from moesplit.conversion.plan import Planned, copied, halves, linear
from moesplit.conversion.shards import Shards


class GraniteMoe(Family):
    architecture = "granitemoe"
    pre = "gpt-2"
    adjacent_rope = True

    def write_metadata(self, writer: GGUFWriter) -> None:
        super().write_metadata(writer)
        writer.add_attention_scale(self.config.get("attention_multiplier", float, 1.0))
        writer.add_embedding_scale(self.config.get("embedding_multiplier", float, 1.0))
        writer.add_residual_scale(self.config.get("residual_multiplier", float, 1.0))
        writer.add_logit_scale(self.config.get("logits_scaling", float, 1.0))
        if shared := self.config.count("shared_intermediate_size"):
            writer.add_expert_shared_feed_forward_length(shared)

    def plan_feed_forward(
        self, source: Shards, layer: int, new: str, old: str
    ) -> Iterator[Planned]:
        moe = f"{old}.block_sparse_moe"
        hidden = self.hidden
        yield from linear(
            source, f"{new}.ffn_gate_inp", f"{moe}.router.layer", self.experts, hidden
        )
        yield from self.plan_stacked(
            source, new, f"{moe}.input_linear.weight", f"{moe}.output_linear.weight"
        )
        if width := self.config.count("shared_intermediate_size"):
            both = copied(source, "", f"{old}.shared_mlp.input_linear.weight", 2 * width, hidden)
            yield from halves(both, f"{new}.ffn_gate_shexp.weight", f"{new}.ffn_up_shexp.weight")
            yield from linear(
                source, f"{new}.ffn_down_shexp", f"{old}.shared_mlp.output_linear", hidden, width
            )
