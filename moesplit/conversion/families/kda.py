"""Kimi Linear and GLM-5.3-Flash: KDA in most layers, and latent attention in the others."""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

import numpy as np
from gguf import GGUFWriter

from moesplit.conversion.families.base import BLOCK, norm, write_keys
from moesplit.conversion.families.deepseek import Latent
from moesplit.conversion.families.indexed import has_own_indexer, plan_indexer, write_indexer
from moesplit.conversion.families.streams import STREAM_RENAMES, plan_block_streams, stream_keys
from moesplit.conversion.plan import Planned, copied, linear, mapped, reshaped
from moesplit.conversion.settings import JsonFile
from moesplit.conversion.shards import Shards

_RECURRENT = "linear_attention"


class _KdaHybrid(Latent):
    decay_shape: ClassVar[tuple[int, ...]] = ()  # after the heads

    def __init__(self, config: JsonFile) -> None:
        super().__init__(JsonFile(config.path, config.values | {"head_dim": None}))
        config = self.config
        self.linear = own = config.section("linear_attn_config")
        self._kda_heads = own.size("num_heads", config.size("linear_num_heads", self.heads))
        self._size = own.size("head_dim", config.size("linear_head_dim", 128))
        self._taps = own.size("short_conv_kernel_size", config.size("linear_conv_kernel_dim", 4))
        kinds = self.layer_kinds("layer_types", _RECURRENT, "full_attention", "indexed_attention")
        self.is_recurrent = [kind == _RECURRENT for kind in kinds] or self.usual_recurrent()

    def usual_recurrent(self) -> list[bool]:
        counted_from_one = self.linear.get("kda_layers", list)
        return [layer + 1 in counted_from_one for layer in range(self.layers)]

    def latent_heads(self) -> list[int]:
        return [int(not is_recurrent) for is_recurrent in self.is_recurrent]

    def write_metadata(self, writer: GGUFWriter) -> None:
        super().write_metadata(writer)
        writer.add_ssm_conv_kernel(self._taps)
        write_keys(writer, {"kda.head_dim": self._size})

    def plan_token_mixing(
        self, source: Shards, layer: int, new: str, old: str
    ) -> Iterator[Planned]:
        if self.is_recurrent[layer]:
            return self._plan_kda(source, new, f"{old}.self_attn")
        return super().plan_token_mixing(source, layer, new, old)

    def _plan_kda(self, source: Shards, new: str, old: str) -> Iterator[Planned]:
        heads = self._kda_heads
        size = self._size
        width = heads * size
        for role in "qkv":
            yield from linear(
                source, f"{new}.attn_{role}", f"{old}.{role}_proj", width, self.hidden
            )
            names = f"{new}.ssm_conv1d_{role}.weight", f"{old}.{role}_conv1d.weight"
            yield replace(
                reshaped(source, *names, width, self._taps), stored_shape=(width, 1, self._taps)
            )
        for role in "fg":
            yield from linear(
                source, f"{new}.ssm_{role}_a", f"{old}.{role}_a_proj", size, self.hidden
            )
            yield from linear(source, f"{new}.ssm_{role}_b", f"{old}.{role}_b_proj", width, size)
        yield from linear(source, f"{new}.ssm_beta", f"{old}.b_proj", heads, self.hidden)
        rates = reshaped(source, f"{new}.ssm_a", f"{old}.A_log", heads, *self.decay_shape)
        yield mapped(rates, lambda logs: -np.exp(logs))
        yield copied(source, f"{new}.ssm_dt.bias", f"{old}.dt_bias", width)
        yield norm(source, f"{new}.ssm_norm", f"{old}.o_norm", size)
        yield from linear(source, f"{new}.attn_output", f"{old}.o_proj", self.hidden, width)


class KimiLinear(_KdaHybrid):
    architecture = "kimi-linear"
    pre = "kimi-k2"
    decay_shape = (1,)
    defaults: ClassVar = {
        "rms_norm_eps": 1e-5,
        "n_shared_experts": 1,
        "first_k_dense_replace": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.446,
    }
    fixed: ClassVar = {"norm_topk_prob": (True,), "mla_use_nope": (True,)}
    aliases: ClassVar = {
        "model_max_length": "max_position_embeddings",
        "moe_renormalize": "norm_topk_prob",
        "moe_router_activation_func": "scoring_func",
        "num_expert_group": "n_group",
        "num_experts_per_token": "num_experts_per_tok",
        "num_shared_experts": "n_shared_experts",
    }
    renames: ClassVar = {r"\.block_sparse_moe\.": ".mlp."}
    expert_names = ("w1", "w3", "w2")


class Glm5Next(_KdaHybrid):
    architecture = "glm5-next"
    pre = "glm4"
    defaults: ClassVar = KimiLinear.defaults | {
        "first_k_dense_replace": 3,
        "routed_scaling_factor": 2.5,
        "q_lora_rank": 1536,
        "index_n_heads": 32,
    }
    fixed: ClassVar = {"index_kpool_always_select_tail": (True,), "qk_rope_head_dim": (0,)}
    renames: ClassVar = STREAM_RENAMES

    def usual_recurrent(self) -> list[bool]:
        return [layer % 4 != 3 for layer in range(self.layers)]

    def write_metadata(self, writer: GGUFWriter) -> None:
        super().write_metadata(writer)
        config = self.config
        write_indexer(writer, config)
        writer.add_layer_norm_eps(1e-6)  # of the indexer's keys
        bound = config.get("linear_lower_bound", float, -5.0)
        keys = {
            "kda.gate_lower_bound": self.linear.get("gate_lower_bound", float, bound),
            "attention.indexer.kpool": config.size("index_kpool", 16),
            "attention.indexer.kpool_select_tail": True,
            "attention.indexer.types": [has_own_indexer(config, n) for n in range(self.layers)],
        }
        write_keys(writer, keys | stream_keys(config, self.layers))

    def plan_layer(self, source: Shards, layer: int, new: str, old: str) -> Iterator[Planned]:
        yield from super().plan_layer(source, layer, new, old)
        yield from plan_block_streams(source, self.config, new, old)
        if not self.is_recurrent[layer] and has_own_indexer(self.config, layer):
            yield from self.plan_pooled_indexer(
                source, f"{new}.indexer", f"{old}.self_attn.indexer"
            )

    def block_twin(self) -> int:
        attending = [layer for layer in range(self.layers) if not self.is_recurrent[layer]]
        return max(layer for layer in attending if has_own_indexer(self.config, layer))

    def plan_block(self, source: Shards, new: str) -> Iterator[Planned]:
        yield from super().plan_block(source, new)
        yield from self.plan_pooled_indexer(source, f"{new}.indexer", f"{BLOCK}.self_attn.indexer")

    def plan_pooled_indexer(self, source: Shards, new: str, old: str) -> Iterator[Planned]:
        size = self.config.size("index_head_dim", 128)
        yield from plan_indexer(source, self.config, new, old)
        for role, shape in (
            ("gate", (size, self.hidden)),
            ("ape", (self.config.size("index_kpool", 16), size)),
        ):
            yield copied(
                source,
                f"{new}_compressor_{role}.weight",
                f"{old}.index_kpool_compress_{role}",
                *shape,
            )
