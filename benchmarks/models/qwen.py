"""Writes Qwen models in random Q4_K_M: Qwen3-30B-A3B, 8 layers of it or of Qwen3.5, or tiny."""

import argparse
import math
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import gguf

from benchmarks.models.random_models import Plan, fill_randomly, plain_vocabulary, write_header
from moesplit.sizes import show_size
from moesplit.weights.projector import MARKERS, QWEN

Shapes: TypeAlias = dict[str, tuple[int, ...]]

_LAYERS, _HIDDEN = 8, 2048
_VOCABULARY = 248_320 // 5  # so that Qwen3.5's head keeps its share of a step
_FINER = ("attn_qkv", "attn_v", "ffn_down")  # what llama-quantize gives Q6_K in some layers
_KEYS = {
    "context_length": 32768,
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
class Model:
    architecture: str
    pre_tokenizer: str
    keys: dict[str, Any]
    layers: list[Shapes]
    vocabulary: int = _VOCABULARY
    hidden: int = _HIDDEN
    block: Shapes | None = None  # for multi-token prediction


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


def qwen3(layers: int, vocabulary: int, experts: int = 128) -> Model:
    keys = {
        "attention.head_count": 32,
        "attention.head_count_kv": 4,
        "attention.key_length": 128,
        "attention.value_length": 128,
        "rope.freq_base": 1e6,
        "feed_forward_length": 6144,
        "expert_count": experts,
        "expert_feed_forward_length": 768,
    }
    layer = _attention(4096, 128) | {"ffn_norm.weight": (_HIDDEN,)} | _mlp("exps", 768, experts)
    return Model("qwen3moe", "qwen2", keys, [layer] * layers, vocabulary)


def _tiny() -> Model:
    """Its arithmetic costs next to nothing, which leaves a layer's fixed costs."""
    keys = {
        "attention.head_count": 4,
        "attention.head_count_kv": 1,
        "attention.key_length": 64,
        "attention.value_length": 64,
        "feed_forward_length": 256,
        "expert_count": 4,
        "expert_used_count": 2,
        "expert_feed_forward_length": 256,
    }
    layer: Shapes = {
        "attn_q.weight": (256, 256),
        "attn_k.weight": (64, 256),
        "attn_v.weight": (64, 256),
        "attn_q_norm.weight": (64,),
        "attn_k_norm.weight": (64,),
        "attn_output.weight": (256, 256),
        "ffn_norm.weight": (256,),
        "ffn_gate_inp.weight": (4, 256),
        "ffn_gate_exps.weight": (4, 256, 256),
        "ffn_up_exps.weight": (4, 256, 256),
        "ffn_down_exps.weight": (4, 256, 256),
    }
    return Model("qwen3moe", "qwen2", keys, [layer] * 48, hidden=256)


MODELS = {
    "qwen3-30b": qwen3(48, 151_936),
    "qwen3-small": qwen3(1, 1024, experts=8),  # for trying a benchmark out
    "tiny": _tiny(),
    "qwen3moe": qwen3(_LAYERS, _VOCABULARY),
    "qwen35moe": Model(
        "qwen35moe",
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
_PREDICTION: Shapes = {
    "nextn.eh_proj.weight": (_HIDDEN, 2 * _HIDDEN),
    **{f"nextn.{name}.weight": (_HIDDEN,) for name in ("enorm", "hnorm", "shared_head_norm")},
}
MODELS["qwen35moe-mtp"] = replace(
    MODELS["qwen35moe"], block=MODELS["qwen35moe"].layers[-1] | _PREDICTION
)


def _is_finer(layer: int, layers: int) -> bool:
    """The first and last eighths, and every third layer between them."""
    eighth = layers // 8
    return layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2


def tensor_plan(model: Model) -> Plan:
    plan: Plan = {
        "token_embd.weight": ("Q4_K", (model.vocabulary, model.hidden)),
        "output_norm.weight": ("F32", (model.hidden,)),
        "output.weight": ("Q6_K", (model.vocabulary, model.hidden)),
    }
    for layer, shapes in enumerate(filter(None, [*model.layers, model.block])):
        is_finer = _is_finer(layer, len(model.layers))
        for name, shape in ({"attn_norm.weight": (model.hidden,)} | shapes).items():
            kind = "Q6_K" if is_finer and name.startswith(_FINER) else "Q4_K"
            is_exact = len(shape) == 1 or name.startswith(("ffn_gate_inp", "ssm_conv1d"))
            plan[f"blk.{layer}.{name}"] = "F32" if is_exact else kind, shape
    return plan


def weight_bytes(model: Model) -> int:
    return sum(
        math.prod(gguf.quant_shape_to_byte_shape(shape, gguf.GGMLQuantizationType[kind]))
        for kind, shape in tensor_plan(model).values()
    )


def start_file(path: Path, model: Model) -> gguf.GGUFWriter:
    keys = _KEYS | model.keys | {"block_count": len(model.layers), "embedding_length": model.hidden}
    if model.block:
        keys |= {"block_count": len(model.layers) + 1, "nextn_predict_layers": 1}
    vocabulary = plain_vocabulary(model.vocabulary, model.pre_tokenizer)
    vocabulary[0][-3:] = MARKERS[QWEN]
    return write_header(path, model.architecture, keys, tensor_plan(model), vocabulary)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("target", type=Path)
    arguments = parser.parse_args()
    model = MODELS[arguments.model]
    folder = arguments.target.absolute().parent
    if not folder.is_dir():
        raise SystemExit(f"there is no folder {folder}")
    needed = weight_bytes(model)
    free = shutil.disk_usage(folder).free
    if free < needed:
        raise SystemExit(f"the file takes {show_size(needed)}, and {folder} has {show_size(free)}")
    is_whole = len(model.layers) > _LAYERS
    fill_randomly(start_file(arguments.target, model), tensor_plan(model), quickly=is_whole)


if __name__ == "__main__":
    main()
