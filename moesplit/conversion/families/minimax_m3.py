"""MiniMax-M3's text model."""

from collections.abc import Iterator
from typing import ClassVar

from gguf import GGUFWriter

from moesplit.conversion.families.base import centred, norm, write_keys
from moesplit.conversion.families.mixtral import MiniMaxM2
from moesplit.conversion.plan import Planned, linear
from moesplit.conversion.settings import JsonFile
from moesplit.conversion.shards import Shards

# By GGUF's key: transformers' setting, the published one, and the default.
_INDEXER = {
    "head_count": ("index_n_heads", "sparse_num_index_heads", 4),
    "key_length": ("index_head_dim", "sparse_index_dim", 128),
    "block_size": ("index_block_size", "sparse_block_size", 128),
    "top_k": ("index_topk_blocks", "sparse_topk_blocks", 16),
    "local_blocks": ("index_local_blocks", "sparse_local_block", 1),
}


class MiniMaxM3(MiniMaxM2):
    architecture = "minimax-m3"
    defaults: ClassVar = MiniMaxM2.defaults | {"rotary_dim": 64}
    fixed: ClassVar = {
        "hidden_act": ("swigluoai", "silu"),
        "swiglu_limit": (7.0,),
        "swiglu_alpha": (1.702,),
    }
    renames: ClassVar = {r"^language_model\.": ""}

    def __init__(self, config: JsonFile) -> None:
        super().__init__(config)
        config = self.config
        sparse = config.section("sparse_attention_config")
        self._indexer = {
            key: sparse.count(published, config.count(usual, default))
            for key, (usual, published, default) in _INDEXER.items()
        }
        kinds = self.layer_kinds("layer_types", "full_attention", "indexed_attention")
        listed = [kind != "full_attention" for kind in kinds] or sparse.get(
            "sparse_attention_freq", list, []
        )
        self._is_indexed = [any(listed[layer : layer + 1]) for layer in range(self.layers)]
        kinds = self.layer_kinds("mlp_layer_types", "dense", "sparse")
        self._dense = (
            kinds.count("dense") if kinds else config.get("moe_layer_freq", list, []).count(0)
        )

    def dense_width(self) -> int:
        return self.config.size("dense_intermediate_size", 12288)

    def write_metadata(self, writer: GGUFWriter) -> None:
        super().write_metadata(writer)
        writer.add_leading_dense_block_count(self._dense)
        writer.add_expert_shared_count(1)
        writer.add_expert_weights_scale(self.config.get("routed_scaling_factor", float, 2.0))
        writer.add_expert_weights_norm(True)
        keys = self._indexer | {"types": self._is_indexed}
        write_keys(writer, {f"attention.indexer.{key}": value for key, value in keys.items()})

    def qk_norm_size(self, rows: int) -> int:
        return self.head_dim

    def plan(self, source: Shards) -> Iterator[Planned]:
        for tensor in super().plan(source):
            yield centred(tensor) if tensor.name.endswith("norm.weight") else tensor

    def plan_token_mixing(
        self, source: Shards, layer: int, new: str, old: str
    ) -> Iterator[Planned]:
        yield from super().plan_token_mixing(source, layer, new, old)
        size = self._indexer["key_length"]
        heads = {"q": self._indexer["head_count"], "k": 1} if self._is_indexed[layer] else {}
        for role, count in heads.items():
            names = f"{new}.indexer.{role}", f"{old}.self_attn.index_{role}"
            yield from linear(
                source, f"{names[0]}_proj", f"{names[1]}_proj", count * size, self.hidden
            )
            yield norm(source, f"{names[0]}_norm", f"{names[1]}_norm", size)

    def plan_feed_forward(
        self, source: Shards, layer: int, new: str, old: str
    ) -> Iterator[Planned]:
        if layer < self._dense:
            yield from self.plan_mlp(source, new, "", f"{old}.mlp", self.dense_width())
            return
        yield from super().plan_feed_forward(source, layer, new, old)
        width = self.config.size("shared_intermediate_size", self.width)
        yield from self.plan_mlp(
            source, new, "_shexp", f"{old}.{self.moe_name}.shared_experts", width
        )
