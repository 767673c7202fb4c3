"""A tiny Kimi K3, which transformers has no class for. It is made from a tiny Kimi Linear."""

import numpy as np

from benchmarks.support.rewrite import rewrite
from moesplit.weights.checkpoint import Checkpoint
from tests.support.models.families import HIDDEN

_LATENT = 64


def make_kimi_k3(linear, target):
    checkpoint, rng = Checkpoint(linear), np.random.default_rng(0)
    keys = dict.fromkeys(key for key in checkpoint.metadata if key.startswith("kimi-linear."))
    keys |= {key.replace("linear", "k3", 1): checkpoint.metadata[key] for key in keys}
    keys |= {
        "general.architecture": "kimi-k3",
        "kimi-k3.attn_res.block_size": 2,
        "kimi-k3.activation.situ_beta": 1.5,
        "kimi-k3.activation.situ_linear_beta": 2.5,
        "kimi-k3.expert_latent_length": _LATENT,
        "kimi-k3.expert_weights_norm": True,
        "kimi-k3.kda.gate_lower_bound": -5.0,
    }

    def random(*shape, mean=0.0):
        return "F32", rng.normal(mean, 0.12, shape).astype(np.float32)

    tensors = {"output_res_score.weight": random(HIDDEN)}
    for layer in checkpoint.layers:
        prefix = f"blk.{layer}"
        width = checkpoint.tensors[f"{prefix}.attn_output.weight"].shape[1]
        own = {"attn_res_score": random(HIDDEN), "ffn_res_score": random(HIDDEN)}
        if rates := checkpoint.tensors.get(f"{prefix}.ssm_a"):
            own |= {"ssm_g": random(width, HIDDEN), "ssm_g_a": None, "ssm_g_b": None}
            tensors[f"{prefix}.ssm_a"] = random(int(np.prod(rates.shape)), mean=-1)
            tensors[f"{prefix}.ssm_dt.bias"] = random(width, mean=-4)
        else:
            own["attn_gate"] = random(width, HIDDEN)
        if layer in checkpoint.moe_layers:
            experts, inner, _ = checkpoint.tensors[f"{prefix}.ffn_up_exps.weight"].shape
            own |= {
                "ffn_routed_down": random(_LATENT, HIDDEN),
                "ffn_routed_norm": random(_LATENT, mean=1),
                "ffn_routed_up": random(HIDDEN, _LATENT),
                "ffn_gate_exps": random(experts, inner, _LATENT),
                "ffn_up_exps": random(experts, inner, _LATENT),
                "ffn_down_exps": random(experts, _LATENT, inner),
            }
        tensors |= {f"{prefix}.{name}.weight": tensor for name, tensor in own.items()}
    return rewrite(linear, target, keys, tensors)
