"""Writes GGUF files whose MoE layers have DeepSeek-V3's shape, in Q4_K."""

from pathlib import Path

import gguf

from benchmarks.models.random_models import (
    Plan,
    Vocabulary,
    fill_randomly,
    leave_sparse,
    plain_vocabulary,
    write_header,
)

_PRE = "deepseek-v3"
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
    path: Path, plan: Plan, layers: int, vocabulary: Vocabulary, **keys: int
) -> gguf.GGUFWriter:
    return write_header(path, "deepseek2", {"block_count": layers} | _KEYS | keys, plan, vocabulary)


def write_sparse(path: Path, vocabulary: int, layers: int) -> Path:
    plan = tensor_plan(vocabulary, layers)
    return leave_sparse(path, start_file(path, plan, layers, plain_vocabulary(vocabulary, _PRE)))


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
    keys = {"leading_dense_block_count": 3, "context_length": 163_840}
    return leave_sparse(path, start_file(path, plan, 61, plain_vocabulary(129_280, _PRE), **keys))


def write_model(path: Path, vocabulary: int) -> None:
    """One layer of random weights."""
    plan = tensor_plan(vocabulary, 1)
    fill_randomly(start_file(path, plan, 1, plain_vocabulary(vocabulary, _PRE)), plan)
