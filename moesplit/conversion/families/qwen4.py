"""Qwen3.8-Flash-Next and Qwen4: Qwen3.5 with residual streams, an n-gram table and an indexer."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count, takewhile
from typing import ClassVar

import numpy as np
from gguf import GGUFValueType, GGUFWriter

from moesplit.conversion.families.base import BLOCK, norm, write_keys
from moesplit.conversion.families.qwen_hybrid import Qwen35Moe
from moesplit.conversion.plan import Planned, concatenated, copied, linear, reshaped, rows_of
from moesplit.conversion.settings import JsonFile
from moesplit.conversion.shards import Shards


class Qwen4Exp(Qwen35Moe):
    architecture = "qwen4exp"
    fixed: ClassVar = Qwen35Moe.fixed | {"indexer_kv_heads": (1,)}

    def __init__(self, config: JsonFile) -> None:
        super().__init__(config)
        config = self.config
        if config.values.get("output_gate_type") != "sigmoid":
            raise config.error(
                "needs 'sigmoid' for 'output_gate_type', as GGUF can record no other"
            )
        self._streams = config.size("hc_count", 4)
        self._rank = config.size("hc_lowrank", 320)
        self._index_heads = config.size("indexer_n_heads")
        self._index_size = config.size("indexer_head_dim")
        self._order = config.size("ngram_size", 3)
        self._heads_per_order = config.size("heads_per_ngram", 8)
        self._ngram_heads = max(1, self._order - 1) * self._heads_per_order
        self._ngram_width = config.size("ple_embed_dim", self.hidden)
        self._ngram_layers = config.get("ple_layer_ids", list, [])  # counted from 1
        if self._ngram_layers not in ([], *([n + 1] for n in range(self.layers))):
            raise config.error(
                "needs at most one layer in 'ple_layer_ids', as GGUF can record no more"
            )
        self._hashes: dict[str, list[int]] = {}

    def write_metadata(self, writer: GGUFWriter) -> None:
        super().write_metadata(writer)
        config = self.config
        ratio = config.size("indexer_compress_ratio")
        writer.add_indexer_head_count(self._index_heads)
        writer.add_indexer_key_length(self._index_size)
        writer.add_indexer_top_k(config.size("indexer_budget"))
        keys = {
            "hyper_connection.count": self._streams,
            "hyper_connection.low_rank": self._rank,
            "attention.compress_ratios": [
                0 if self.is_recurrent(n) else ratio for n in range(self.layers)
            ],
        }
        if self._ngram_layers:
            end_ids = np.ravel(config.values.get("ple_eos_token_id", [])).tolist()
            keys |= {
                "ple.layers": [self._ngram_layers[0] - 1],
                "ple.ngram_size": self._order,
                "ple.heads_per_ngram": self._heads_per_order,
                "ple.conv_kernel": config.size("ple_conv_kernel_size", 4),
                "ple.eos_token_id": JsonFile(config.path, {"eos_token_id": end_ids[0]}).get(
                    "eos_token_id", int
                ),
                "ple.image_token_id": config.count("image_token_id"),
                "embedding_length_per_layer_input": self._ngram_width // self._ngram_heads,
            }
        write_keys(writer, keys)

    def write_stored_settings(self, writer: GGUFWriter, source: Shards) -> None:
        for key, values in self._hashes.items():
            writer.add_key_value(
                f"qwen4exp.ple.{key}", values, GGUFValueType.ARRAY, GGUFValueType.UINT64
            )

    def plan_end(self, source: Shards, root: str) -> Iterator[Planned]:
        return self.plan_streams(source, "output_hc", f"{root}.hyper_connection_mixer")

    def plan_layer(self, source: Shards, layer: int, new: str, old: str) -> Iterator[Planned]:
        for ours, theirs in (("attn", "attn"), ("ffn", "mlp")):
            names = f"{new}.hc_{ours}", f"{old}.{theirs}_hyper_connection"
            yield from self.plan_streams(source, *names)
            shape = self._streams, self._streams * self.hidden
            yield from linear(
                source, f"{names[0]}_inject", f"{names[1]}.block_inject_weight", *shape
            )
        if layer + 1 in self._ngram_layers and old != BLOCK:
            yield from self._plan_ngrams(source, f"{new}.ple", f"{old}.ple")
        yield from self.plan_token_mixing(source, layer, new, old)
        if not self.is_recurrent(layer):
            yield from self._plan_indexer(source, f"{new}.indexer", f"{old}.self_attn.indexer")
        yield from self.plan_feed_forward(source, layer, new, old)

    def plan_block(self, source: Shards, new: str) -> Iterator[Planned]:
        yield from self.plan_block_input(source, f"{new}.nextn", self._streams * self.hidden)
        yield from self.plan_layer(source, self.block_twin(), new, BLOCK)
        yield from self.plan_streams(
            source, f"{new}.nextn.hc_head", f"{BLOCK}.hyper_connection_mixer"
        )

    def plan_streams(self, source: Shards, new: str, old: str) -> Iterator[Planned]:
        width = self._streams * self.hidden
        yield norm(source, f"{new}_norm", f"{old}.hc_norm", width)
        yield from linear(source, f"{new}_down", f"{old}.input_mix_weight_down", self._rank, width)
        yield from linear(source, f"{new}_up", f"{old}.input_mix_weight_up", width, self._rank)

    def _plan_indexer(self, source: Shards, new: str, old: str) -> Iterator[Planned]:
        size = self._index_size
        queries = self._index_heads * size
        both = copied(source, "", f"{old}.index_qk_proj.weight", queries + size, self.hidden)
        for role, rows in zip("qk", np.split(np.arange(queries + size), [queries]), strict=True):
            yield rows_of(replace(both, name=f"{new}.{role}_proj.weight"), rows)
            yield norm(source, f"{new}.{role}_norm", f"{old}.{role}_layernorm", size)

    def _plan_ngrams(self, source: Shards, new: str, old: str) -> Iterator[Planned]:
        width = self._streams * self.hidden
        yield from linear(source, f"{new}_key", f"{old}.key_proj", width, self._ngram_width)
        yield from linear(
            source, f"{new}_value", f"{old}.value_proj", self.hidden, self._ngram_width
        )
        for role in ("key", "query", "conv"):
            yield norm(source, f"{new}_norm_{role}", f"{old}.norm_{role}", width)
        taps = self.config.size("ple_conv_kernel_size", 4)
        yield reshaped(source, f"{new}_conv1d.weight", f"{old}.conv1d.weight", width, taps)

        old = f"{old}.ple_embedding"
        self._hashes = {
            "layer_multipliers": source.integers(f"{old}.layer_multipliers", self._order),
            "head_offsets": source.integers(f"{old}.ngram_heads_offsets", self._ngram_heads),
            "head_vocab_sizes": source.integers(
                f"{old}.ngram_heads_vocab_sizes", self._ngram_heads
            ),
        }
        shards = (f"{old}.ngram_embedding.shard_{index}.weight" for index in count())
        names = list(takewhile(source.__contains__, shards)) or [f"{old}.ngram_embedding.weight"]
        columns = self._ngram_width // self._ngram_heads
        parts = [copied(source, "", name, source.shape(name)[0], columns) for name in names]
        yield concatenated("per_layer_token_embd.weight", parts)


class Qwen4Moe(Qwen4Exp):
    defaults: ClassVar = Qwen4Exp.defaults | {
        "indexer_n_heads": 4,
        "indexer_head_dim": 256,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
    }
