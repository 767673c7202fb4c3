"""Qwen's MoE models, and OLMoE, which names its tensors alike."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

from gguf import GGUFWriter

from moesplit.conversion.families.base import Family
from moesplit.conversion.plan import Planned, copied, halves, transposed
from moesplit.conversion.settings import JsonFile
from moesplit.conversion.shards import Shards

ALL_SPARSE: dict[str, tuple[Any, ...]] = {"decoder_sparse_step": (1,), "mlp_only_layers": ([],)}


def write_sections(writer: GGUFWriter, rope: JsonFile, usual: list[int]) -> None:
    """How many of RoPE's pairs follow an image's time, rows and columns."""
    sections = rope.get("mrope_section", list, usual)
    if len(sections) > 4 or not all(type(n) is int and 0 <= n < 1 << 31 for n in sections):
        raise rope.error("needs up to four counts for 'mrope_section'")
    writer.add_rope_dimension_sections([*sections, 0, 0, 0, 0][:4])


class Qwen2Moe(Family):
    architecture = "qwen2moe"
    pre = "qwen2"
    width_key = "moe_intermediate_size"
    fixed: ClassVar = ALL_SPARSE | {"norm_topk_prob": (False,), "use_sliding_window": (False,)}

    def write_metadata(self, writer: GGUFWriter) -> None:
        super().write_metadata(writer)
        writer.add_expert_shared_feed_forward_length(
            self.config.size("shared_expert_intermediate_size")
        )

    def plan_feed_forward(
        self, source: Shards, layer: int, new: str, old: str
    ) -> Iterator[Planned]:
        yield from super().plan_feed_forward(source, layer, new, old)
        width = self.config.size("shared_expert_intermediate_size")
        shared = f"{old}.mlp.shared_expert"
        yield from self.plan_mlp(source, new, "_shexp", shared, width)
        gate = copied(
            source, f"{new}.ffn_gate_inp_shexp.weight", f"{shared}_gate.weight", 1, self.hidden
        )
        yield replace(gate, shape=(self.hidden,))


class Qwen3Moe(Family):
    architecture = "qwen3moe"
    pre = "qwen2"
    width_key = "moe_intermediate_size"
    fixed: ClassVar = ALL_SPARSE

    def write_metadata(self, writer: GGUFWriter) -> None:
        super().write_metadata(writer)
        if not self.config.get("norm_topk_prob", bool, False):
            raise self.config.error("turns norm_topk_prob off, which GGUF cannot record for Qwen3")
        if self.config.get("use_sliding_window", bool, False):
            writer.add_sliding_window(self.config.size("sliding_window"))

    def qk_norm_size(self, rows: int) -> int:
        return self.head_dim


class Qwen3VlMoe(Qwen3Moe):
    architecture = "qwen3vlmoe"
    defaults: ClassVar = {"norm_topk_prob": True}

    def write_metadata(self, writer: GGUFWriter) -> None:
        super().write_metadata(writer)
        write_sections(writer, self.rope, [24, 20, 20])
        later = self.config.section("vision_config").get("deepstack_visual_indexes", list, [])
        writer.add_num_deepstack_layers(len(later))

    def plan_stacked(self, source: Shards, new: str, gate_up: str, down: str) -> Iterator[Planned]:
        """The published ones are transposed."""
        if source.shape(down) == (self.experts, self.hidden, self.width):
            yield from super().plan_stacked(source, new, gate_up, down)
            return
        both = transposed(source, "", gate_up, self.experts, 2 * self.width, self.hidden)
        yield from halves(both, f"{new}.ffn_gate_exps.weight", f"{new}.ffn_up_exps.weight")
        name = f"{new}.ffn_down_exps.weight"
        yield transposed(source, name, down, self.experts, self.hidden, self.width)


class Olmoe(Family):
    architecture = "olmoe"
    pre = "olmo"
    defaults: ClassVar = {"rms_norm_eps": 1e-5}
    fixed: ClassVar = {"norm_topk_prob": (False,), "clip_qkv": (None,)}

    def qk_norm_size(self, rows: int) -> int:
        return rows
