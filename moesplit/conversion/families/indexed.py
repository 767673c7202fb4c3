"""DeepSeek-V3.2 and GLM-5: latent attention over the tokens that an indexer picks."""

from collections.abc import Iterator
from typing import ClassVar

from gguf import GGUFWriter

from moesplit.conversion.families.deepseek import DeepseekV3
from moesplit.conversion.plan import Planned, copied
from moesplit.conversion.settings import JsonFile
from moesplit.conversion.shards import Shards


def _shape(config: JsonFile) -> tuple[int, int]:
    return config.size("index_n_heads"), config.size("index_head_dim", 128)


def write_indexer(writer: GGUFWriter, config: JsonFile) -> None:
    heads, size = _shape(config)
    writer.add_indexer_head_count(heads)
    writer.add_indexer_key_length(size)
    writer.add_indexer_top_k(config.size("index_topk", 2048))


def plan_indexer(source: Shards, config: JsonFile, new: str, old: str) -> Iterator[Planned]:
    heads, size = _shape(config)
    hidden = config.size("hidden_size")
    for ours, theirs, shape in (
        ("attn_q_b.weight", "wq_b.weight", (heads * size, config.size("q_lora_rank"))),
        ("attn_k.weight", "wk.weight", (size, hidden)),
        ("k_norm.weight", "k_norm.weight", (size,)),
        ("k_norm.bias", "k_norm.bias", (size,)),
        ("proj.weight", "weights_proj.weight", (heads, hidden)),
    ):
        yield copied(source, f"{new}.{ours}", f"{old}.{theirs}", *shape)


def has_own_indexer(config: JsonFile, layer: int) -> bool:
    """If not, the layer attends to the tokens that the one before it did."""
    kinds = config.values.get("indexer_types") or config.values.get("index_topk_pattern")
    if kinds is None:
        offset = config.count("index_skip_topk_offset", 2)
        return max(layer - offset + 1, 0) % (config.count("index_topk_freq") or 1) == 0
    layers = config.size("num_hidden_layers")
    allowed = ("full", "F", "shared", "S") if layer else ("full", "F")
    listed = isinstance(kinds, list | str) and len(kinds) == layers
    if not listed or kinds[layer] not in allowed:
        raise config.error(
            "needs 'full' or 'shared' in indexer_types for each layer, and 'full' for the first"
        )
    return kinds[layer] in ("full", "F")


class DeepseekV32(DeepseekV3):
    architecture = "deepseek32"
    defaults: ClassVar = DeepseekV3.defaults | {"index_n_heads": 64}
    fixed: ClassVar = DeepseekV3.fixed | {"indexer_rope_interleave": (False,)}

    def has_indexer(self, layer: int) -> bool:
        return True

    def block_twin(self) -> int:
        return max(filter(self.has_indexer, range(self.layers)))

    def write_metadata(self, writer: GGUFWriter) -> None:
        super().write_metadata(writer)
        write_indexer(writer, self.config)

    def plan_token_mixing(
        self, source: Shards, layer: int, new: str, old: str
    ) -> Iterator[Planned]:
        yield from super().plan_token_mixing(source, layer, new, old)
        new = f"{new}.indexer"
        old = f"{old}.self_attn.indexer"
        if not self.has_indexer(layer):
            source.skip(name for name in source.unused if name.startswith(f"{old}."))
            return
        yield from plan_indexer(source, self.config, new, old)


class GlmDsa(DeepseekV32):
    architecture = "glm-dsa"
    pre = "glm4"
    defaults: ClassVar = DeepseekV3.defaults | {
        "rms_norm_eps": 1e-5,
        "q_lora_rank": 2048,
        "n_group": 1,
        "topk_group": 1,
        "index_n_heads": 32,
    }
    fixed: ClassVar = DeepseekV3.fixed | {"indexer_rope_interleave": (True,)}

    def has_indexer(self, layer: int) -> bool:
        return has_own_indexer(self.config, layer)

    def write_metadata(self, writer: GGUFWriter) -> None:
        super().write_metadata(writer)
        # Even if all are true, since without the key llama.cpp guesses from the context length.
        own = [self.has_indexer(layer) for layer in range(self.layers)]
        writer.add_array(f"{self.architecture}.attention.indexer.types", own)
