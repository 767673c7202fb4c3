"""Writes a small GGUF file of each family, in the types of Q4_K_M, whose values mean nothing."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import gguf
import numpy as np

from benchmarks.models.random_models import Plan, plain_vocabulary, write_header

Shapes: TypeAlias = dict[str, tuple[int, ...]]

_LAYERS, _VOCABULARY, _EXPERTS = 3, 512, 8
_WIDTH, _HEADS, _HEAD = 256, 4, 64  # a row is then one block of a K-quant
_SQUARE, _VECTOR = (_WIDTH, _WIDTH), (_WIDTH,)
# llama-quantize gives these Q6_K in about half of the layers. Here it is in all of them.
_FINER = ("attn_v.", "attn_qkv.", "ffn_down")
_KEYS = {
    "block_count": _LAYERS,
    "context_length": 4096,
    "embedding_length": _WIDTH,
    "attention.head_count": _HEADS,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "expert_count": _EXPERTS,
    "expert_used_count": 2,
}


def _weights(shape: tuple[int, ...], *names: str) -> Shapes:
    return {f"{name}.weight": shape for name in names}


_ROUTED = (
    _weights(_VECTOR, "attn_norm")
    | _weights((_EXPERTS, _WIDTH), "ffn_gate_inp")
    | _weights((_EXPERTS, *_SQUARE), "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")
)
_MOE = _ROUTED | _weights(_VECTOR, "ffn_norm")
_POST_MOE = _ROUTED | _weights(_VECTOR, "post_attention_norm")
_SHARED = _weights(_SQUARE, "ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp")
_GATED_SHARED = _SHARED | _weights(_VECTOR, "ffn_gate_inp_shexp")
_ATTENTION = _weights(_SQUARE, "attn_q", "attn_k", "attn_v", "attn_output")
_BIASES: Shapes = {f"attn_{role}.bias": _VECTOR for role in "qkv"}
_HEAD_NORMS = _weights((_HEAD,), "attn_q_norm", "attn_k_norm")
_WHOLE_NORMS = _weights(_VECTOR, "attn_q_norm", "attn_k_norm")
_GPT_OSS: Shapes = {
    "attn_output.bias": _VECTOR,
    "attn_sinks.weight": (_HEADS,),
    "ffn_gate_inp.bias": (_EXPERTS,),
    **{f"ffn_{role}_exps.bias": (_EXPERTS, _WIDTH) for role in ("gate", "up", "down")},
}
_GEMMA: Shapes = {
    **_weights(_SQUARE, "ffn_gate", "ffn_up", "ffn_down"),
    **_weights(_VECTOR, "post_attention_norm", "pre_ffw_norm_2"),
    **_weights(_VECTOR, "post_ffw_norm", "post_ffw_norm_1", "post_ffw_norm_2"),
    "ffn_gate_inp.scale": _VECTOR,
    "ffn_down_exps.scale": (_EXPERTS,),
    "layer_output_scale.weight": (1,),
}
_GEMMA_KEYS = {
    "attention.sliding_window": 128,
    "attention.sliding_window_pattern": [True] * _LAYERS,
}
_LATENT: Shapes = {
    **_weights(_SQUARE, "attn_q_a", "attn_output"),
    **_weights(_VECTOR, "attn_q_a_norm", "attn_kv_a_norm"),
    "attn_q_b.weight": (_HEADS * 2 * _HEAD, _WIDTH),
    "attn_kv_a_mqa.weight": (_WIDTH + _HEAD, _WIDTH),
    "attn_k_b.weight": (_HEADS, _WIDTH, _HEAD),
    "attn_v_b.weight": (_HEADS, _HEAD, _WIDTH),
}
_LATENT_KEYS = {
    "attention.key_length_mla": 2 * _HEAD,
    "attention.value_length_mla": _HEAD,
    "attention.kv_lora_rank": _WIDTH,
    "rope.dimension_count": _HEAD,
}
_INDEXER: Shapes = {
    "indexer.attn_q_b.weight": _SQUARE,
    "indexer.attn_k.weight": (_HEAD, _WIDTH),
    "indexer.proj.weight": (_HEADS, _WIDTH),
    "indexer.k_norm.weight": (_HEAD,),
    "indexer.k_norm.bias": (_HEAD,),
}
_SPARSE_KEYS = _LATENT_KEYS | {
    "attention.indexer.head_count": _HEADS,
    "attention.indexer.key_length": _HEAD,
    "attention.indexer.top_k": 32,
}
_GATED_ATTENTION = _ATTENTION | _HEAD_NORMS | {"attn_q.weight": (2 * _WIDTH, _WIDTH)}
_RECURRENT: Shapes = {
    **_weights(_SQUARE, "attn_gate", "ssm_out"),
    **_weights((_HEADS, _WIDTH), "ssm_alpha", "ssm_beta"),
    "attn_qkv.weight": (3 * _WIDTH, _WIDTH),
    "ssm_conv1d.weight": (3 * _WIDTH, 4),
    "ssm_a": (_HEADS,),
    "ssm_dt.bias": (_HEADS,),
    "ssm_norm.weight": (_HEAD,),
}
_RECURRENT_KEYS = {
    "ssm.conv_kernel": 4,
    "ssm.state_size": _HEAD,
    "ssm.group_count": _HEADS,
    "ssm.time_step_rank": _HEADS,
    "ssm.inner_size": _WIDTH,
}


@dataclass(frozen=True, slots=True)
class Family:
    architecture: str
    layer: Shapes
    keys: dict[str, Any] = field(default_factory=dict)
    last_layer: Shapes | None = None  # if it differs


_NEXT_ATTENTION = _POST_MOE | _GATED_SHARED | _GATED_ATTENTION
_NEXT_RECURRENT = _POST_MOE | _GATED_SHARED | _RECURRENT
_SPARSE = _MOE | _SHARED | _LATENT | _INDEXER
FAMILIES = {
    "Granite": Family("granitemoe", _MOE | _ATTENTION),
    "Mixtral": Family("llama", _MOE | _ATTENTION),
    "OLMoE": Family("olmoe", _MOE | _ATTENTION | _WHOLE_NORMS),
    "Qwen3": Family("qwen3moe", _MOE | _ATTENTION | _HEAD_NORMS),
    "MiniMax-M2": Family("minimax-m2", _MOE | _ATTENTION | _WHOLE_NORMS),
    "gpt-oss": Family(
        "gpt-oss", _POST_MOE | _ATTENTION | _BIASES | _GPT_OSS, {"attention.sliding_window": 128}
    ),
    "GLM-4.5": Family("glm4moe", _POST_MOE | _SHARED | _ATTENTION | _BIASES | _HEAD_NORMS),
    "Gemma 4": Family("gemma4", _MOE | _ATTENTION | _HEAD_NORMS | _GEMMA, _GEMMA_KEYS),
    "Qwen2": Family("qwen2moe", _MOE | _GATED_SHARED | _ATTENTION | _BIASES),
    "Qwen3-Next, attention": Family("qwen3next", _NEXT_ATTENTION),
    "Qwen3.5, DeltaNet": Family("qwen35moe", _NEXT_RECURRENT, _RECURRENT_KEYS, _NEXT_ATTENTION),
    "DeepSeek-V3": Family("deepseek2", _MOE | _SHARED | _LATENT, _LATENT_KEYS),
    "DeepSeek-V3.2": Family("deepseek32", _SPARSE, _SPARSE_KEYS),
    "GLM-5": Family("glm-dsa", _SPARSE, _SPARSE_KEYS),
}


def _type_of(name: str, shape: tuple[int, ...]) -> str:
    is_small = any(part in name for part in ("gate_inp", "conv1d", "indexer.proj", ".bias"))
    if is_small or len(shape) == 1:
        return "F32"
    if shape[-1] % 256:
        return "Q5_0"
    return "Q6_K" if name.startswith(_FINER) else "Q4_K"


def write_family(path: Path, family: Family) -> Path:
    plan: Plan = {
        "token_embd.weight": ("Q6_K", (_VOCABULARY, _WIDTH)),
        "output_norm.weight": ("F32", _VECTOR),
    }
    layers = [family.layer] * (_LAYERS - 1) + [family.last_layer or family.layer]
    for index, shapes in enumerate(layers):
        plan |= {f"blk.{index}.{name}": (_type_of(name, s), s) for name, s in shapes.items()}
    if family.architecture == "gemma4":
        plan["rope_freqs.weight"] = "F32", (_HEAD // 2,)
    vocabulary = plain_vocabulary(_VOCABULARY, "gpt-2")
    writer = write_header(path, family.architecture, _KEYS | family.keys, plan, vocabulary)
    for kind, shape in plan.values():
        sizes = gguf.quant_shape_to_byte_shape(shape, gguf.GGMLQuantizationType[kind])
        writer.write_tensor_data(
            np.ones(shape, np.float32) if kind == "F32" else np.zeros(sizes, np.uint8)
        )
    writer.close()
    return path
