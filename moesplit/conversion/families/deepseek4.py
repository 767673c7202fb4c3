"""DeepSeek-V4, whose checkpoints have names of their own, and may hold experts in FP4."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter

from moesplit.conversion.families.base import BLOCK, Family, norm, write_keys
from moesplit.conversion.families.indexed import write_indexer
from moesplit.conversion.families.streams import (
    STREAM_RENAMES,
    plan_block_streams,
    plan_read,
    stream_keys,
)
from moesplit.conversion.plan import Planned, as_mxfp4, copied, linear, mapped
from moesplit.conversion.settings import JsonFile
from moesplit.conversion.shards import Shards

_RATIOS = {
    "sliding_attention": 0,
    "compressed_sparse_attention": 4,
    "heavily_compressed_attention": 128,
}
_ROOT_SOFTPLUS = 4


def _with_one_rope(config: JsonFile) -> JsonFile:
    """transformers writes two. GGUF has the scaling of the compressed layers', and both bases."""
    both = config.section("rope_parameters")
    if "compress" not in both.values:
        return config
    compressed = both.get("compress", dict)
    own: dict[str, Any] = {
        "rope_parameters": compressed
        | {"rope_theta": both.section("main").get("rope_theta", float)},
        "compress_rope_theta": compressed.get("rope_theta"),
    }
    if compressed.get("attention_factor") == 1:
        del own["rope_parameters"]["attention_factor"]
    return JsonFile(config.path, config.values | own)


class DeepseekV4(Family):
    architecture = "deepseek4"
    pre = "deepseek-v3"
    width_key = "moe_intermediate_size"
    expert_names = ("w1", "w3", "w2")
    defaults: ClassVar = {"head_dim": 512, "index_n_heads": 64, "index_topk": 512}
    fixed: ClassVar = {
        "scoring_func": ("sqrtsoftplus",),
        "norm_topk_prob": (True,),
        "num_key_value_heads": (1,),
        "n_shared_experts": (1,),
        "compress_rates": ({kind: ratio for kind, ratio in _RATIOS.items() if ratio},),
    }
    renames: ClassVar = STREAM_RENAMES | {
        r"^(?=layers\.|norm\.|hc_head|embed\.)": "model.",
        r"^model\.embed\.": "model.embed_tokens.",
        r"^head\.": "lm_head.",
        r"\.attn\.norm\.": ".attn.kv_norm.",
        r"\.attn_norm\.": ".input_layernorm.",
        r"\.ffn_norm\.": ".post_attention_layernorm.",
        r"\.ffn\.gate\.bias$": ".ffn.gate.choice_bias",
        r"\.ffn\.": ".mlp.",
        r"\.scale$": ".weight_scale_inv",
        r"shared_experts\.w1": "shared_experts.gate_proj",
        r"shared_experts\.w2": "shared_experts.down_proj",
        r"shared_experts\.w3": "shared_experts.up_proj",
    }

    def __init__(self, config: JsonFile) -> None:
        super().__init__(_with_one_rope(config))
        config = self.config
        self._rank = config.size("q_lora_rank", 1024)
        self._groups = config.size("o_groups", 8)
        self._group_rank = config.size("o_lora_rank", 1024)
        self._ratios = [_RATIOS[kind] for kind in self.layer_kinds("layer_types", *_RATIOS)]
        self._ratios = self._ratios or config.get("compress_ratios", list)[: self.layers]
        if len(self._ratios) < self.layers or any(r not in _RATIOS.values() for r in self._ratios):
            raise config.error("needs 0, 4 or 128 in compress_ratios for each layer")
        kinds = self.layer_kinds("mlp_layer_types", "hash_moe", "moe")
        self._hashed = kinds.count("hash_moe") if kinds else config.count("num_hash_layers", 3)

    def rotated_dims(self) -> int:
        share = self.config.size("qk_rope_head_dim", 64) / self.head_dim
        return int(self.head_dim * self.rope.get("partial_rotary_factor", float, share))

    def write_metadata(self, writer: GGUFWriter) -> None:
        super().write_metadata(writer)
        config = self.config
        write_indexer(writer, config)
        writer.add_q_lora_rank(self._rank)
        writer.add_sliding_window(config.size("sliding_window", 128))
        writer.add_expert_shared_count(1)
        writer.add_expert_weights_scale(config.get("routed_scaling_factor", float, 1.5))
        writer.add_expert_weights_norm(True)
        keys = {
            "expert_gating_func": _ROOT_SOFTPLUS,
            "hash_layer_count": self._hashed,
            "attention.output_group_count": self._groups,
            "attention.output_lora_rank": self._group_rank,
            "attention.compress_ratios": self._ratios,
            "attention.compress_rope_freq_base": config.get("compress_rope_theta", float, 160000.0),
        }
        write_keys(writer, keys | stream_keys(config, self.layers))

    def plan_end(self, source: Shards, root: str) -> Iterator[Planned]:
        yield from super().plan_end(source, root)
        yield from plan_read(source, self.config, "output_hc", f"{root}.hc_head", writes=False)

    def keeps_block(self, source: Shards) -> bool:
        """llama.cpp reads it only from a file of its own."""
        return False

    def plan_separate_block(self, source: Shards, own: list[Planned]) -> list[Planned]:
        if f"{BLOCK}.enorm.weight" not in source:
            return []
        new = f"blk.{self.layers}"
        return [
            *(tensor for tensor in own if tensor.name in ("token_embd.weight", "output.weight")),
            *self.plan_end(source, BLOCK),
            *self.plan_block_input(source, f"{new}.nextn", self.hidden),
            *self.plan_layer(source, self.layers, new, BLOCK),
        ]

    def block_entry(self, key: str, values: list[Any]) -> Any:
        return 0 if key == "attention.compress_ratios" else values[-1]

    def plan_token_mixing(
        self, source: Shards, layer: int, new: str, old: str
    ) -> Iterator[Planned]:
        yield from plan_block_streams(source, self.config, new, old)
        old = f"{old}.attn"
        hidden = self.hidden
        size = self.head_dim
        joined = self._groups * self._group_rank
        for ours, theirs, shape in (
            ("q_a", "wq_a", (self._rank, hidden)),
            ("q_b", "wq_b", (self.heads * size, self._rank)),
            ("kv", "wkv", (size, hidden)),
            ("output_a", "wo_a", (joined, self.heads * size // self._groups)),
            ("output_b", "wo_b", (hidden, joined)),
        ):
            yield from linear(source, f"{new}.attn_{ours}", f"{old}.{theirs}", *shape)
        yield norm(source, f"{new}.attn_q_a_norm", f"{old}.q_norm", self._rank)
        yield norm(source, f"{new}.attn_kv_a_norm", f"{old}.kv_norm", size)
        yield copied(source, f"{new}.attn_sinks.weight", f"{old}.attn_sink", self.heads)
        ratio = self._ratios[layer] if layer < self.layers else 0
        if ratio:
            yield from self._plan_compressor(source, f"{new}.attn", old, size, ratio)
        if ratio == 4:
            new = f"{new}.indexer"
            old = f"{old}.indexer"
            heads = self.config.size("index_n_heads")
            size = self.config.size("index_head_dim", 128)
            yield from linear(source, f"{new}.attn_q_b", f"{old}.wq_b", heads * size, self._rank)
            yield from linear(source, f"{new}.proj", f"{old}.weights_proj", heads, hidden)
            yield from self._plan_compressor(source, new, old, size, ratio)

    def _plan_compressor(
        self, source: Shards, new: str, old: str, size: int, ratio: int
    ) -> Iterator[Planned]:
        new = f"{new}_compressor"
        old = f"{old}.compressor"
        width = 2 * size if ratio == 4 else size
        for role in ("kv", "gate"):
            yield from linear(source, f"{new}_{role}", f"{old}.w{role}", width, self.hidden)
        yield copied(source, f"{new}_ape.weight", f"{old}.ape", ratio, width)
        yield norm(source, f"{new}_norm", f"{old}.norm", size)

    def plan_feed_forward(
        self, source: Shards, layer: int, new: str, old: str
    ) -> Iterator[Planned]:
        yield from super().plan_feed_forward(source, layer, new, old)
        yield from self.plan_mlp(source, new, "_shexp", f"{old}.mlp.shared_experts", self.width)
        old = f"{old}.mlp.gate"
        source.skip([f"{old}.bias_vl"])  # for images
        if layer >= self._hashed:
            yield copied(source, f"{new}.exp_probs_b.bias", f"{old}.choice_bias", self.experts)
            return
        source.skip([f"{old}.choice_bias"])
        shape = self.vocabulary, self.config.size(self.top_k_key)
        table = copied(source, f"{new}.ffn_gate_tid2eid.weight", f"{old}.tid2eid", *shape)
        table = mapped(table, lambda ids: ids.astype(np.int32))
        yield replace(table, encoded=GGMLQuantizationType.I32)

    def plan_expert(self, source: Shards, old: str, rows: int, columns: int) -> Planned:
        if not source.holds_bytes(old):
            return super().plan_expert(source, old, rows, columns)
        scales = f"{old}_scale_inv"
        source.claim(old, (rows, columns // 2), as_bytes=True)
        source.claim(scales, (rows, columns // 32), as_bytes=True)
        return Planned(
            "",
            (rows, columns),
            lambda _, a, b: as_mxfp4(source.raw(old, a, b), source.raw(scales, a, b)),
            encoded=GGMLQuantizationType.MXFP4,
        )
