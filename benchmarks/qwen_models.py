"""Writes 8 layers of Qwen3-30B-A3B or Qwen3.5-35B-A3B in random Q4_K_M, for benchmarks.speed."""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from benchmarks.random_models import Plan, fill_randomly, plain_vocabulary, write_header

Shapes: TypeAlias = dict[str, tuple[int, ...]]

_LAYERS, _HIDDEN = 8, 2048
_VOCABULARY = 248_320 // 5  # so that Qwen3.5's head keeps its share of a step
# The layers and tensors that llama-quantize gives Q6_K.
_FINER_LAYERS, _FINER = (0, 3, 6, 7), ("attn_qkv", "attn_v", "ffn_down")
_KEYS = {
    "block_count": _LAYERS,
    "context_length": 32768,
    "embedding_length": _HIDDEN,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "expert_used_count": 8,
}
_RECURRENT = {
    "attn_qkv.weight": (8192, _HIDDEN),
    "attn_gate.weight": (4096, _HIDDEN),
    "ssm_alpha.weight": (32, _HIDDEN),
    "ssm_beta.weight": (32, _HIDDEN),
    "ssm_conv1d.weight": (8192, 4),
    "ssm_a": (32,),
    "ssm_dt.bias": (32,),
    "ssm_norm.weight": (128,),
    "ssm_out.weight": (_HIDDEN, 4096),
}


@dataclass(frozen=True, slots=True)
class Family:
    pre_tokenizer: str
    keys: dict[str, Any]
    layers: list[Shapes]


def _attention(queries: int, head: int) -> Shapes:
    return {
        "attn_q.weight": (queries, _HIDDEN),
        "attn_k.weight": (512, _HIDDEN),
        "attn_v.weight": (512, _HIDDEN),
        "attn_q_norm.weight": (head,),
        "attn_k_norm.weight": (head,),
        "attn_output.weight": (_HIDDEN, 4096),
    }


def _mlp(suffix: str, width: int, *count: int) -> Shapes:
    return {
        f"ffn_gate_inp{'' if count else '_shexp'}.weight": (*count, _HIDDEN),
        f"ffn_gate_{suffix}.weight": (*count, width, _HIDDEN),
        f"ffn_up_{suffix}.weight": (*count, width, _HIDDEN),
        f"ffn_down_{suffix}.weight": (*count, _HIDDEN, width),
    }


_FAMILIES = {
    "qwen3moe": Family(
        "qwen2",
        {
            "attention.head_count": 32,
            "attention.head_count_kv": 4,
            "attention.key_length": 128,
            "attention.value_length": 128,
            "rope.freq_base": 1e6,
            "feed_forward_length": 6144,
            "expert_count": 128,
            "expert_feed_forward_length": 768,
        },
        [_attention(4096, 128) | {"ffn_norm.weight": (_HIDDEN,)} | _mlp("exps", 768, 128)]
        * _LAYERS,
    ),
    "qwen35moe": Family(
        "qwen35",
        {
            "attention.head_count": 16,
            "attention.head_count_kv": 2,
            "attention.key_length": 256,
            "attention.value_length": 256,
            "rope.dimension_count": 64,
            "rope.dimension_sections": [11, 11, 10, 0],
            "rope.freq_base": 1e7,
            "expert_count": 256,
            "expert_feed_forward_length": 512,
            "expert_shared_feed_forward_length": 512,
            "full_attention_interval": 4,
            "ssm.conv_kernel": 4,
            "ssm.state_size": 128,
            "ssm.group_count": 16,
            "ssm.time_step_rank": 32,
            "ssm.inner_size": 4096,
        },
        [
            (_attention(8192, 256) if layer % 4 == 3 else _RECURRENT)
            | {"post_attention_norm.weight": (_HIDDEN,)}
            | _mlp("exps", 512, 256)
            | _mlp("shexp", 512)
            for layer in range(_LAYERS)
        ],
    ),
}


def tensor_plan(family: Family) -> Plan:
    plan: Plan = {
        "token_embd.weight": ("Q4_K", (_VOCABULARY, _HIDDEN)),
        "output_norm.weight": ("F32", (_HIDDEN,)),
        "output.weight": ("Q6_K", (_VOCABULARY, _HIDDEN)),
    }
    for layer, shapes in enumerate(family.layers):
        for name, shape in ({"attn_norm.weight": (_HIDDEN,)} | shapes).items():
            kind = "Q6_K" if layer in _FINER_LAYERS and name.startswith(_FINER) else "Q4_K"
            is_exact = len(shape) == 1 or name.startswith(("ffn_gate_inp", "ssm_conv1d"))
            plan[f"blk.{layer}.{name}"] = "F32" if is_exact else kind, shape
    return plan


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=_FAMILIES)
    parser.add_argument("target", type=Path)
    arguments = parser.parse_args()
    family = _FAMILIES[arguments.family]
    plan, vocabulary = tensor_plan(family), plain_vocabulary(_VOCABULARY, family.pre_tokenizer)
    keys = _KEYS | family.keys
    fill_randomly(write_header(arguments.target, arguments.family, keys, plan, vocabulary), plan)


if __name__ == "__main__":
    main()
