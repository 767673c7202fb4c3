"""Writes a few layers of Qwen3.8-Flash-Next, GLM-5.3-Flash or DeepSeek-V4-Flash, at random.

The vocabulary shrinks with the layers, so that the head keeps its share of a step.
"""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import gguf

from benchmarks.models.random_models import Plan, fill_randomly, plain_vocabulary, write_header

Shapes: TypeAlias = dict[str, tuple[int, ...]]

_STREAMS = 4
_EXACT = ("ffn_gate_inp", "conv1d", "_ape", "_fn", "_inject", "indexer.proj")
_KEYS = {
    "context_length": 262_144,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "attention.indexer.key_length": 128,
    "hyper_connection.count": _STREAMS,
}
_SINKHORN_KEYS = {
    "embedding_length": 4096,
    "attention.head_count": 64,
    "attention.key_length": 512,
    "attention.value_length": 512,
    "expert_feed_forward_length": 2048,
    "expert_shared_count": 1,
    "expert_weights_norm": True,
    "hyper_connection.sinkhorn_iterations": 20,
    "hyper_connection.epsilon": 1e-6,
}


@dataclass(frozen=True, slots=True)
class Model:
    keys: dict[str, Any]
    layers: list[Shapes]
    others: Shapes
    dense_type: str = "Q4_K"
    expert_type: str = "Q4_K"


def _mlp(suffix: str, hidden: int, width: int, *count: int) -> Shapes:
    return {
        f"ffn_gate{suffix}": (*count, width, hidden),
        f"ffn_up{suffix}": (*count, width, hidden),
        f"ffn_down{suffix}": (*count, hidden, width),
    }


def _moe(hidden: int, width: int, experts: int) -> Shapes:
    routed = _mlp("_exps", hidden, width, experts)
    return {"ffn_gate_inp": (experts, hidden)} | routed | _mlp("_shexp", hidden, width)


def _gated_streams(name: str) -> Shapes:
    width = _STREAMS * 2560
    return {f"{name}_norm": (width,), f"{name}_down": (320, width), f"{name}_up": (width, 320)}


def _qwen(layers: Sequence[int], vocabulary: int) -> Model:
    hidden, wide = 2560, _STREAMS * 2560
    table_rows = 20_000_003 * len(layers) ** 2 // 48**2  # for each head
    recurrent: Shapes = {
        "attn_qkv": (10240, hidden),
        "attn_gate": (6144, hidden),
        "ssm_alpha": (48, hidden),
        "ssm_beta": (48, hidden),
        "ssm_conv1d": (10240, 4),
        "ssm_a": (48,),
        "ssm_dt.bias": (48,),
        "ssm_norm": (128,),
        "ssm_out": (hidden, 6144),
    }
    attention: Shapes = {
        "attn_q": (12288, hidden),
        "attn_k": (512, hidden),
        "attn_v": (512, hidden),
        "attn_q_norm": (256,),
        "attn_k_norm": (256,),
        "attn_output": (hidden, 6144),
        "indexer.q_proj": (512, hidden),
        "indexer.k_proj": (128, hidden),
        "indexer.q_norm": (128,),
        "indexer.k_norm": (128,),
    }
    ngrams: Shapes = {
        "ple_key": (wide, hidden),
        "ple_value": (hidden, hidden),
        "ple_conv1d": (wide, 4),
        **{f"ple_norm_{role}": (wide,) for role in ("key", "query", "conv")},
    }
    common = _moe(hidden, 640, 512) | {"ffn_gate_inp_shexp": (hidden,)}
    for name in ("hc_attn", "hc_ffn"):
        common |= _gated_streams(name) | {f"{name}_inject": (_STREAMS, wide)}
    keys = {
        "embedding_length": hidden,
        "attention.head_count": 24,
        "attention.head_count_kv": 2,
        "attention.key_length": 256,
        "attention.value_length": 256,
        "attention.indexer.head_count": 4,
        "attention.indexer.top_k": 2048,
        "attention.compress_ratios": [4 * (layer % 4 == 3) for layer in layers],
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "rope.freq_base": 1e7,
        "expert_count": 512,
        "expert_used_count": 10,
        "expert_feed_forward_length": 640,
        "expert_shared_feed_forward_length": 640,
        "full_attention_interval": 4,
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": 16,
        "ssm.time_step_rank": 48,
        "ssm.inner_size": 6144,
        "hyper_connection.low_rank": 320,
        "embedding_length_per_layer_input": 160,
        "ple.layers": [1],
        "ple.ngram_size": 3,
        "ple.heads_per_ngram": 8,
        "ple.conv_kernel": 4,
        "ple.eos_token_id": vocabulary - 1,
        "ple.layer_multipliers": [31_415_926_535_897, 27_182_818_284_591, 14_142_135_623_731],
        "ple.head_vocab_sizes": [table_rows - head for head in range(16)],
        "ple.head_offsets": [table_rows * head for head in range(16)],
    }
    shapes = [
        common | (attention if layer % 4 == 3 else recurrent) | (ngrams if layer == 1 else {})
        for layer in layers
    ]
    table: Shapes = {"per_layer_token_embd": (16 * table_rows, 160)}
    return Model(keys, shapes, _gated_streams("output_hc") | table)


def _sinkhorn_layer() -> Shapes:
    shapes: Shapes = {"attn_norm": (4096,), "ffn_norm": (4096,)}
    for name in ("hc_attn", "hc_ffn"):
        shapes |= {
            f"{name}_fn": (24, _STREAMS * 4096),
            f"{name}_base": (24,),
            f"{name}_scale": (3,),
        }
    return shapes


def _clamps(layers: Sequence[int]) -> dict[str, Any]:
    return {f"swiglu_clamp_{kind}": [10.0] * len(layers) for kind in ("exp", "shexp")}


def _glm(layers: Sequence[int], vocabulary: int) -> Model:
    kda: Shapes = {
        **{f"attn_{role}": (8192, 4096) for role in "qkv"},
        **{f"ssm_conv1d_{role}": (8192, 1, 4) for role in "qkv"},
        **{f"ssm_{role}_a": (128, 4096) for role in "fg"},
        **{f"ssm_{role}_b": (8192, 128) for role in "fg"},
        "ssm_beta": (64, 4096),
        "ssm_a": (64,),
        "ssm_dt.bias": (8192,),
        "ssm_norm": (128,),
        "attn_output": (4096, 8192),
    }
    latent: Shapes = {
        "attn_q_a": (1536, 4096),
        "attn_q_a_norm": (1536,),
        "attn_q_b": (64 * 256, 1536),
        "attn_kv_a_mqa": (512, 4096),
        "attn_kv_a_norm": (512,),
        "attn_k_b": (64, 512, 256),
        "attn_v_b": (64, 256, 512),
        "attn_output": (4096, 64 * 256),
        "indexer.attn_q_b": (32 * 128, 1536),
        "indexer.attn_k": (128, 4096),
        "indexer.k_norm": (128,),
        "indexer.k_norm.bias": (128,),
        "indexer.proj": (32, 4096),
        "indexer_compressor_gate": (128, 4096),
        "indexer_compressor_ape": (4, 128),
    }
    keys = {
        "feed_forward_length": 12288,
        "attention.head_count_kv": [int(layer % 4 == 3) for layer in layers],
        "attention.key_length_mla": 256,
        "attention.value_length_mla": 256,
        "attention.q_lora_rank": 1536,
        "attention.kv_lora_rank": 512,
        "attention.layer_norm_epsilon": 1e-6,
        "attention.indexer.head_count": 32,
        "attention.indexer.top_k": 2048,
        "attention.indexer.kpool": 4,
        "rope.dimension_count": 0,
        "leading_dense_block_count": sum(layer < 3 for layer in layers),
        "expert_count": 288,
        "expert_used_count": 8,
        "expert_gating_func": 2,
        "expert_weights_scale": 2.5,
        "ssm.conv_kernel": 4,
        "kda.head_dim": 128,
        "kda.gate_lower_bound": -5.0,
    }
    moe = _moe(4096, 2048, 288) | {"exp_probs_b.bias": (288,)}
    shapes = [
        _sinkhorn_layer()
        | (latent if layer % 4 == 3 else kda)
        | (_mlp("", 4096, 12288) if layer < 3 else moe)
        for layer in layers
    ]
    return Model(_SINKHORN_KEYS | _clamps(layers) | keys, shapes, {"output_norm": (4096,)})


def _compressor(name: str, size: int, ratio: int) -> Shapes:
    width = size * (2 if ratio == 4 else 1)
    return {
        f"{name}_compressor_kv": (width, 4096),
        f"{name}_compressor_gate": (width, 4096),
        f"{name}_compressor_ape": (ratio, width),
        f"{name}_compressor_norm": (size,),
    }


def _deepseek(layers: Sequence[int], vocabulary: int) -> Model:
    ratios = [0 if layer < 2 else 128 if layer % 2 else 4 for layer in layers]
    common: Shapes = {
        **_sinkhorn_layer(),
        **_moe(4096, 2048, 256),
        "attn_q_a": (1024, 4096),
        "attn_q_a_norm": (1024,),
        "attn_q_b": (64 * 512, 1024),
        "attn_kv": (512, 4096),
        "attn_kv_a_norm": (512,),
        "attn_sinks": (64,),
        "attn_output_a": (8 * 1024, 4096),
        "attn_output_b": (4096, 8 * 1024),
    }
    indexer: Shapes = {"indexer.attn_q_b": (64 * 128, 1024), "indexer.proj": (64, 4096)}
    by_ratio = {
        0: {},
        4: _compressor("attn", 512, 4) | _compressor("indexer", 128, 4) | indexer,
        128: _compressor("attn", 512, 128),
    }
    keys = {
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": 1024,
        "attention.sliding_window": 128,
        "attention.output_group_count": 8,
        "attention.output_lora_rank": 1024,
        "attention.compress_ratios": ratios,
        "attention.compress_rope_freq_base": 160_000.0,
        "attention.indexer.head_count": 64,
        "attention.indexer.top_k": 512,
        "rope.dimension_count": 64,
        "rope.freq_base": 10_000.0,
        "expert_count": 256,
        "expert_used_count": 6,
        "expert_gating_func": 4,
        "expert_weights_scale": 1.5,
        "hash_layer_count": sum(layer < 3 for layer in layers),
    }
    shapes = [
        common
        | by_ratio[ratio]
        | ({"ffn_gate_tid2eid": (vocabulary, 6)} if layer < 3 else {"exp_probs_b.bias": (256,)})
        for layer, ratio in zip(layers, ratios, strict=True)
    ]
    others: Shapes = {
        "output_norm": (4096,),
        "output_hc_fn": (_STREAMS, _STREAMS * 4096),
        "output_hc_base": (_STREAMS,),
        "output_hc_scale": (1,),
    }
    return Model(_SINKHORN_KEYS | _clamps(layers) | keys, shapes, others, "Q8_0", "MXFP4")


@dataclass(frozen=True, slots=True)
class Family:
    model: Callable[[Sequence[int], int], Model]
    layers: int
    vocabulary: int
    sample: Sequence[int]  # layers of each kind, few enough for two engines to hold at once


FAMILIES = {
    "qwen4exp": Family(_qwen, 48, 248_320, range(4)),
    "glm5-next": Family(_glm, 45, 154_880, (6, 7)),
    "deepseek4": Family(_deepseek, 43, 129_280, (4, 5)),
}


def _type_of(model: Model, name: str, shape: tuple[int, ...]) -> str:
    if name.endswith("tid2eid"):
        return "I32"
    if len(shape) == 1 or any(part in name for part in _EXACT):
        return "F32"
    if name == "per_layer_token_embd":
        return "IQ4_NL"
    kind = model.expert_type if name.endswith("_exps") else model.dense_type
    return "Q5_0" if kind == "Q4_K" and shape[-1] % 256 else kind


def start_file(path: Path, architecture: str, is_whole: bool) -> tuple[gguf.GGUFWriter, Plan]:
    family = FAMILIES[architecture]
    layers = range(family.layers) if is_whole else family.sample
    vocabulary = family.vocabulary * len(layers) // family.layers // 32 * 32
    model = family.model(layers, vocabulary)
    table = vocabulary, model.keys["embedding_length"]
    shapes = {"token_embd": table, "output": table} | model.others
    for index, own in enumerate(model.layers):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in own.items()}
    plan: Plan = {
        name + ".weight" * (not name.endswith((".bias", "ssm_a"))): (
            _type_of(model, name, shape),
            shape,
        )
        for name, shape in shapes.items()
    }
    keys = _KEYS | model.keys | {"block_count": len(layers)}
    return write_header(path, architecture, keys, plan, plain_vocabulary(vocabulary, "qwen2")), plan


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architecture", choices=FAMILIES)
    parser.add_argument("target", type=Path)
    arguments = parser.parse_args()
    writer, plan = start_file(arguments.target, arguments.architecture, is_whole=False)
    fill_randomly(writer, plan, quickly=True)


if __name__ == "__main__":
    main()
