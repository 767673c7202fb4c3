"""Writes GGUF files whose MoE layers have DeepSeek-V3's shape, in Q4_K."""

import math
import os
from pathlib import Path
from typing import TypeAlias

import gguf
import numpy as np

from benchmarks.random_blocks import random_blocks
from moesplit.byte_level import token_text

Plan: TypeAlias = dict[str, tuple[str, tuple[int, ...]]]  # each tensor's type and shape

_HIDDEN, _HEADS, _EXPERTS, _WIDTH, _Q_RANK, _LATENT = 7168, 128, 256, 2048, 1536, 512
_DENSE_WIDTH = 18432
_KEYS: dict[str, int | float | bool] = {
    "context_length": 8192,
    "embedding_length": _HIDDEN,
    "feed_forward_length": _DENSE_WIDTH,
    "attention.head_count": _HEADS,
    "attention.head_count_kv": 1,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "attention.key_length": 576,
    "attention.value_length": _LATENT,
    "attention.key_length_mla": 192,
    "attention.value_length_mla": 128,
    "attention.q_lora_rank": _Q_RANK,
    "attention.kv_lora_rank": _LATENT,
    "rope.dimension_count": 64,
    "leading_dense_block_count": 0,
    "expert_count": _EXPERTS,
    "expert_used_count": 8,
    "expert_group_count": 8,
    "expert_group_used_count": 4,
    "expert_feed_forward_length": _WIDTH,
    "expert_shared_count": 1,
    "expert_gating_func": 2,
    "expert_weights_scale": 2.5,
    "expert_weights_norm": True,
}


def tensor_plan(vocabulary: int, layers: int) -> Plan:
    layer = {
        "attn_norm": (_HIDDEN,),
        "attn_q_a": (_Q_RANK, _HIDDEN),
        "attn_q_a_norm": (_Q_RANK,),
        "attn_q_b": (_HEADS * 192, _Q_RANK),
        "attn_kv_a_mqa": (576, _HIDDEN),
        "attn_kv_a_norm": (_LATENT,),
        "attn_k_b": (_HEADS, _LATENT, 128),
        "attn_v_b": (_HEADS, 128, _LATENT),
        "attn_output": (_HIDDEN, _HEADS * 128),
        "ffn_norm": (_HIDDEN,),
    }
    for role, shape in (
        ("gate", (_WIDTH, _HIDDEN)),
        ("up", (_WIDTH, _HIDDEN)),
        ("down", (_HIDDEN, _WIDTH)),
    ):
        layer |= {f"ffn_{role}_exps": (_EXPERTS, *shape), f"ffn_{role}_shexp": shape}
    layer["ffn_gate_inp"] = (_EXPERTS, _HIDDEN)
    shapes = {
        f"blk.{i}.{name}.weight": shape for i in range(layers) for name, shape in layer.items()
    }
    shapes |= {f"blk.{i}.exp_probs_b.bias": (_EXPERTS,) for i in range(layers)}
    shapes |= dict.fromkeys(["token_embd.weight", "output.weight"], (vocabulary, _HIDDEN))
    shapes["output_norm.weight"] = (_HIDDEN,)

    def type_of(name: str, shape: tuple[int, ...]) -> str:
        if len(shape) == 1 or "gate_inp" in name:
            return "F32"
        return "Q5_0" if shape[-1] % 256 else "Q4_K"  # as llama-quantize does with short rows

    return {name: (type_of(name, shape), shape) for name, shape in shapes.items()}


def start_file(
    path: Path, plan: Plan, layers: int, tokens: list[str], merges: list[str], pre: str, **keys: int
) -> gguf.GGUFWriter:
    """Writes the header."""
    writer = gguf.GGUFWriter(path, "deepseek2")
    writer.add_block_count(layers)
    for key, value in (_KEYS | keys).items():
        kind = (
            gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        )
        writer.add_key_value(f"deepseek2.{key}", value, kind)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_merges(merges)
    for name, (type_name, shape) in plan.items():
        quantization = gguf.GGMLQuantizationType[type_name]
        sizes = gguf.quant_shape_to_byte_shape(shape, quantization)
        writer.add_tensor_info(name, sizes, np.dtype(np.uint8), math.prod(sizes), quantization)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    return writer


def _plain_vocabulary(size: int) -> tuple[list[str], list[str]]:
    tokens = [token_text(bytes([byte])) for byte in range(256)] + ["ab"]
    return tokens + [f"t{index}" for index in range(len(tokens), size)], ["a b"]


def leave_sparse(path: Path, writer: gguf.GGUFWriter, cut: int = 0) -> Path:
    """Ends a started file with weights of zero, which take no disk."""
    size = sum(-(-info.nbytes // 32) * 32 for info in writer.tensors[0].values())
    writer.close()
    os.truncate(path, -(-path.stat().st_size // 32) * 32 + size - cut)
    return path


def write_sparse(path: Path, vocabulary: int, layers: int) -> Path:
    plan = tensor_plan(vocabulary, layers)
    return leave_sparse(
        path, start_file(path, plan, layers, *_plain_vocabulary(vocabulary), "deepseek-v3")
    )


def write_whole_q4_k_m(path: Path) -> Path:
    """All of DeepSeek-V3, sparse. What Q4_K_M promotes in some layers is Q6_K in all."""
    plan = tensor_plan(129_280, 61)
    for layer in range(3):
        plan = {
            k: v
            for k, v in plan.items()
            if not k.startswith((f"blk.{layer}.ffn_", f"blk.{layer}.exp_")) or "norm" in k
        }
        plan[f"blk.{layer}.ffn_down.weight"] = "Q4_K", (_HIDDEN, _DENSE_WIDTH)
        for role in ("gate", "up"):
            plan[f"blk.{layer}.ffn_{role}.weight"] = "Q4_K", (_DENSE_WIDTH, _HIDDEN)
    for name, (_, shape) in plan.items():
        if name == "output.weight" or "ffn_down" in name or "attn_v_b" in name:
            plan[name] = "Q6_K", shape
    tokens, merges = _plain_vocabulary(129_280)
    keys = {"leading_dense_block_count": 3, "context_length": 163_840}
    return leave_sparse(path, start_file(path, plan, 61, tokens, merges, "deepseek-v3", **keys))


def write_model(path: Path, vocabulary: int) -> None:
    """One layer of random weights."""
    plan, rng = tensor_plan(vocabulary, 1), np.random.default_rng(0)
    writer = start_file(path, plan, 1, *_plain_vocabulary(vocabulary), "deepseek-v3")
    for name, (type_name, shape) in plan.items():
        # Large embeddings keep tokens distinct, so that routing is spread over all experts.
        data = random_blocks(rng, type_name, shape, 1.0 if name == "token_embd.weight" else 0.01)
        writer.write_tensor_data(np.ones(shape, np.float32) if "norm" in name else data)
    writer.close()
