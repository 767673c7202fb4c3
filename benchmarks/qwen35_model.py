"""Writes 8 of Qwen3.5-35B-A3B's 40 layers with random Q4_K_M weights, for benchmarks.speed."""

import argparse
from pathlib import Path

from benchmarks.random_models import Plan, fill_randomly, plain_vocabulary, write_header

_LAYERS, _HIDDEN, _EXPERTS, _WIDTH = 8, 2048, 256, 512
_VOCABULARY = 248_320 // 5  # so that the head keeps its share of a step
_KEYS = {
    "block_count": _LAYERS,
    "context_length": 32768,
    "embedding_length": _HIDDEN,
    "attention.head_count": 16,
    "attention.head_count_kv": 2,
    "attention.key_length": 256,
    "attention.value_length": 256,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "rope.dimension_count": 64,
    "rope.dimension_sections": [11, 11, 10, 0],
    "rope.freq_base": 1e7,
    "expert_count": _EXPERTS,
    "expert_used_count": 8,
    "expert_feed_forward_length": _WIDTH,
    "expert_shared_feed_forward_length": _WIDTH,
    "full_attention_interval": 4,
    "ssm.conv_kernel": 4,
    "ssm.state_size": 128,
    "ssm.group_count": 16,
    "ssm.time_step_rank": 32,
    "ssm.inner_size": 4096,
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
_ATTENTION = {
    "attn_q.weight": (8192, _HIDDEN),
    "attn_k.weight": (512, _HIDDEN),
    "attn_v.weight": (512, _HIDDEN),
    "attn_q_norm.weight": (256,),
    "attn_k_norm.weight": (256,),
    "attn_output.weight": (_HIDDEN, 4096),
}
_COMMON = {
    "attn_norm.weight": (_HIDDEN,),
    "post_attention_norm.weight": (_HIDDEN,),
    "ffn_gate_inp.weight": (_EXPERTS, _HIDDEN),
    "ffn_gate_inp_shexp.weight": (_HIDDEN,),
    "ffn_gate_exps.weight": (_EXPERTS, _WIDTH, _HIDDEN),
    "ffn_up_exps.weight": (_EXPERTS, _WIDTH, _HIDDEN),
    "ffn_down_exps.weight": (_EXPERTS, _HIDDEN, _WIDTH),
    "ffn_gate_shexp.weight": (_WIDTH, _HIDDEN),
    "ffn_up_shexp.weight": (_WIDTH, _HIDDEN),
    "ffn_down_shexp.weight": (_HIDDEN, _WIDTH),
}
# The layers and tensors that llama-quantize gives Q6_K.
_FINER_LAYERS, _FINER = (0, 3, 6, 7), ("attn_qkv", "attn_v", "ffn_down")


def tensor_plan() -> Plan:
    plan: Plan = {
        "token_embd.weight": ("Q4_K", (_VOCABULARY, _HIDDEN)),
        "output_norm.weight": ("F32", (_HIDDEN,)),
        "output.weight": ("Q6_K", (_VOCABULARY, _HIDDEN)),
    }
    for layer in range(_LAYERS):
        for name, shape in (
            *(_ATTENTION if layer % 4 == 3 else _RECURRENT).items(),
            *_COMMON.items(),
        ):
            kind = "Q6_K" if layer in _FINER_LAYERS and name.startswith(_FINER) else "Q4_K"
            is_exact = len(shape) == 1 or name.startswith(("ffn_gate_inp", "ssm_conv1d"))
            plan[f"blk.{layer}.{name}"] = "F32" if is_exact else kind, shape
    return plan


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", type=Path)
    plan, vocabulary = tensor_plan(), plain_vocabulary(_VOCABULARY, "qwen35")
    fill_randomly(
        write_header(parser.parse_args().target, "qwen35moe", _KEYS, plan, vocabulary), plan
    )


if __name__ == "__main__":
    main()
