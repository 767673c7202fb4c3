"""A tiny transformers configuration for each family and variant."""

import copy
import math

import transformers

VOCABULARY, CONTEXT, LAYERS, HIDDEN, EXPERTS = 333, 1024, 3, 96, 8
# The tests' sequences are several times as long as these.
WINDOW, ORIGINAL_CONTEXT, INDEXED = 45, 64, 48

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 3,
    "max_position_embeddings": CONTEXT,
    "intermediate_size": 64,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,
}


def _rope(kind="default", theta=500.0, **options):
    if kind == "yarn":
        options = {"factor": 16.0, "original_max_position_embeddings": ORIGINAL_CONTEXT} | options
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **options}}


_GRANITE = _rope() | {
    "num_local_experts": EXPERTS,
    "attention_multiplier": 0.2,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.7,
    "logits_scaling": 0.8,
    "tie_word_embeddings": True,
}
_QWEN = {"intermediate_size": 128, "moe_intermediate_size": 32, "num_experts": EXPERTS}
_QWEN3 = _QWEN | {"head_dim": 40, "norm_topk_prob": True}
_ROUTED = {"moe_intermediate_size": 32, "n_routed_experts": 16, "first_k_dense_replace": 1}
_GROUPED = {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
_LATENT = _ROUTED | {
    "num_key_value_heads": 6,
    "q_lora_rank": 64,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 64,
}
_V2 = _LATENT | _rope("yarn", mscale=0.707, mscale_all_dim=0.707) | {"n_shared_experts": 2}
_V3 = _LATENT | _GROUPED | _rope("yarn", mscale=1.0, mscale_all_dim=1.0)
_GLM = _ROUTED | _rope(partial_rotary_factor=0.5) | {"head_dim": 32, "attention_bias": True}
_GPT_OSS = {"head_dim": 32, "num_local_experts": EXPERTS, "sliding_window": WINDOW}
# With this base YaRN's ramp ends at pair 6, so that rounding its bounds changes nothing.
_WHOLE_BOUNDS = (ORIGINAL_CONTEXT / (2 * math.pi)) ** (16 / 5.99999)
_HYBRID = _QWEN | {
    "num_hidden_layers": 4,
    "head_dim": 32,
    "shared_expert_intermediate_size": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
_GEMMA = {
    "enable_moe_block": True,
    "num_experts": EXPERTS,
    "top_k_experts": 3,
    "moe_intermediate_size": 32,
    "hidden_size_per_layer_input": 0,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "sliding_window": WINDOW,
    "head_dim": 32,
    "global_head_dim": 64,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "final_logit_softcapping": 4.0,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": 2000.0,
            "partial_rotary_factor": 0.25,
        },
    },
}
# With fewer heads, some tokens score exactly 0 in all of them, and tie.
_INDEXER = {"index_topk": INDEXED, "index_head_dim": 64, "index_n_heads": 32}
_GLM5 = _LATENT | _INDEXER | _rope()
_QWEN4 = (
    _HYBRID
    | _rope(partial_rotary_factor=0.5, mrope_section=[3, 3, 2], mrope_interleaved=True)
    | {
        "full_attention_interval": 2,
        "output_gate_type": "sigmoid",
        "hc_lowrank": 32,
        "ple_layer_ids": [3],
        "heads_per_ngram": 3,
        "ngram_vocab_size_base": 500,
        "split_ngram_parts": 4,
        "indexer_n_heads": 32,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 32,
        "indexer_budget": INDEXED,
        "indexer_compress_ratio": 4,
    }
)
_KDA = _LATENT | {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
    "linear_num_heads": 6,
    "linear_head_dim": 32,
    "rms_norm_eps": 1e-6,
}
_KIMI = {key: value for key, value in _KDA.items() if key != "n_routed_experts"} | {
    "num_local_experts": 16
}
_V4 = _INDEXER | {
    "num_hidden_layers": 4,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "qk_rope_head_dim": 32,
    "q_lora_rank": 64,
    "o_groups": 2,
    "o_lora_rank": 32,
    "intermediate_size": 32,
    "moe_intermediate_size": 32,
    "n_routed_experts": 16,
    "compress_ratios": [0, 4, 128, 4],
    "num_hash_layers": 2,
    "sliding_window": WINDOW,
    "swiglu_limit": 1.5,
    "index_head_dim": 64,  # llama.cpp crashes if it equals head_dim
    "index_topk": INDEXED // 4,
    "rope_theta": 500.0,
    "compress_rope_theta": 2000.0,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 16.0,
        "original_max_position_embeddings": ORIGINAL_CONTEXT,
    },
}
_M3 = _rope(partial_rotary_factor=0.5) | {
    "head_dim": 32,
    "rotary_dim": 16,
    "num_local_experts": EXPERTS,
    "dense_intermediate_size": 96,
    "shared_intermediate_size": 64,
    "mlp_layer_types": ["dense", "sparse", "sparse"],
    "layer_types": ["full_attention", "indexed_attention", "indexed_attention"],
    "index_n_heads": 2,
    "index_head_dim": 32,
    "index_block_size": 16,
    "index_topk_blocks": 4,
}
_NEMOTRON = {
    "num_hidden_layers": 6,
    "hybrid_override_pattern": "ME*EME",
    "head_dim": 32,
    "mamba_num_heads": 4,
    "mamba_head_dim": 32,
    "ssm_state_size": 64,
    "n_groups": 2,
    "n_routed_experts": EXPERTS,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 64,
    "routed_scaling_factor": 2.5,
}

VARIANTS = {
    "granitemoe": ("granitemoe", _GRANITE),
    "granitemoe-shared": ("granitemoeshared", _GRANITE | {"shared_intermediate_size": 40}),
    "mixtral": ("mixtral", _rope("linear", factor=2.0)),
    "qwen2moe": ("qwen2_moe", _QWEN | {"shared_expert_intermediate_size": 96}),
    "qwen3moe": ("qwen3_moe", _QWEN3),
    "qwen3moe-yarn": ("qwen3_moe", _QWEN3 | _rope("yarn")),
    "qwen3moe-window": (
        "qwen3_moe",
        _QWEN3 | {"use_sliding_window": True, "sliding_window": WINDOW},
    ),
    "olmoe": ("olmoe", {"num_experts": EXPERTS, "num_key_value_heads": 6}),
    "deepseek-v2-lite": ("deepseek_v2", _V2 | {"q_lora_rank": None}),
    "deepseek-v2": ("deepseek_v2", _V2 | _GROUPED | {"topk_method": "group_limited_greedy"}),
    "deepseek-v3": ("deepseek_v3", _V3),
    "kimi-k2": (
        "deepseek_v3",
        _V3
        | _rope(
            "yarn",
            factor=64.0,
            original_max_position_embeddings=200,
            beta_fast=1.0,
            mscale=1.0,
            mscale_all_dim=1.0,
        )
        | {"n_group": 1, "topk_group": 1},
    ),
    "kimi-k2.5": ("deepseek_v3", _V3 | {"n_group": 1, "topk_group": 1}),
    "glm-4.7-flash": ("glm4_moe_lite", _LATENT | {"kv_lora_rank": 48, "qk_nope_head_dim": 24}),
    "glm-4.7-flash-epsilon": ("glm4_moe_lite", _LATENT | {"rms_norm_eps": 0.1}),
    "glm-4.5": ("glm4_moe", _GLM | {"use_qk_norm": True, "routed_scaling_factor": 2.5}),
    "glm-4.5-air": ("glm4_moe", _GLM),
    "gpt-oss": ("gpt_oss", _GPT_OSS | _rope("yarn", truncate=False)),
    "gpt-oss-whole-bounds": ("gpt_oss", _GPT_OSS | _rope("yarn", _WHOLE_BOUNDS, truncate=False)),
    "minimax-m2": (
        "minimax_m2",
        _rope(partial_rotary_factor=0.5) | {"head_dim": 32, "num_local_experts": EXPERTS},
    ),
    "qwen3next": (
        "qwen3_next",
        _HYBRID
        | _rope(partial_rotary_factor=0.25)
        | {"linear_num_value_heads": 4, "full_attention_interval": 3},
    ),
    "qwen35moe": (
        "qwen3_5_moe_text",
        _HYBRID | _rope(partial_rotary_factor=0.5, mrope_section=[3, 3, 2], mrope_interleaved=True),
    ),
    "gemma4": ("gemma4_text", _GEMMA),
    # llama.cpp gives the latent norms this epsilon too, and 1e-5 there tips an indexer's choice.
    "glm-5": ("glm_moe_dsa", _GLM5 | {"rms_norm_eps": 1e-6}),
    "glm-5.2": (
        "glm_moe_dsa",
        _GLM5 | {"num_hidden_layers": 4, "indexer_types": ["full", "shared", "full", "shared"]},
    ),
    "deepseek-v3.2": ("deepseek_v32", _V3 | _INDEXER),
    "qwen3vlmoe": ("qwen3_vl_moe", _QWEN | _rope(mrope_section=[6, 5, 5]) | {"head_dim": 32}),
    "qwen4exp": ("qwen4_exp_text", _QWEN4),
    "qwen4": ("qwen4_moe_text", _QWEN4 | {"indexer_head_dim": 64, "ple_layer_ids": None}),
    "kimi-linear": ("kimi_linear", _KIMI | {"q_lora_rank": None}),
    "glm5-next": (
        "glm5_next",
        _KDA | _INDEXER | {"qk_rope_head_dim": 0, "index_kpool": 4, "swiglu_limit": 1.5},
    ),
    "deepseek4": ("deepseek_v4", _V4),
    "minimax-m3": ("minimax_m3_vl", _M3),
    "nemotron-nano": ("nemotron_h", _NEMOTRON),
    "nemotron-super": ("nemotron_h", _NEMOTRON | {"moe_latent_size": 64}),
}

# Where llama.cpp departs from transformers, and so from moesplit.
LLAMA_CPP_DIFFERS = {
    "qwen3moe-window": "it ignores the window",
    "deepseek-v2": "it ranks groups by their two best scores, where V2 takes the best",
    "kimi-k2": "it ignores the file's yarn_beta_fast",
    "glm-4.7-flash-epsilon": "it gives the latent norms the epsilon of the others",
    "gpt-oss": "it rounds YaRN's bounds",
}
NEWEST = ["qwen4exp", "kimi-linear", "glm5-next", "deepseek4", "minimax-m3", "nemotron-super"]
WITH_INDEXER = [
    *("glm-5", "glm-5.2", "deepseek-v3.2"),
    *("qwen4exp", "qwen4", "glm5-next", "deepseek4", "minimax-m3"),
]
# Which conda-forge's llama.cpp lacks.
IN_NEWER_LLAMA = [*WITH_INDEXER, "nemotron-super"]

ONE_OF_EACH = [
    *("granitemoe", "mixtral", "qwen2moe", "qwen3moe", "olmoe"),
    *("deepseek-v3", "glm-4.5", "gpt-oss-whole-bounds", "minimax-m2"),
    *("qwen3next", "qwen35moe", "gemma4", "glm-5.2", "deepseek-v3.2"),
    *NEWEST,
]


_TOWER = {"hidden_size": 32, "intermediate_size": 32}
# For the families that are published only with one.
_QWEN_TOWER = _TOWER | {
    "depth": 3,
    "num_heads": 2,
    "out_hidden_size": HIDDEN,
    "num_position_embeddings": 36,
}
_GEMMA_TOWER = _TOWER | {
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "position_embedding_size": 400,
    "standardize": True,
    "use_clipped_linears": True,
}
_TOWERS = {
    "qwen3_vl_moe": {"vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]}},
    "glm5_next": {
        "vision_config": _TOWER
        | {
            "depth": 1,
            "num_heads": 2,
            "out_hidden_size": HIDDEN,
            "projection_intermediate_size": 32,
        }
    },
    "minimax_m3_vl": {
        "vision_config": _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2},
        "projector_hidden_size": 32,
    },
}


def config_of(variant, marker_ids=None, **changes):
    """With the ids that mark an image, it has an encoder."""
    kind, settings = VARIANTS[variant]
    settings = _COMMON | copy.deepcopy(settings) | changes
    if kind in _TOWERS:
        settings = {"text_config": settings} | _TOWERS[kind]
    elif variant == "gemma4" and marker_ids:
        text = settings | {"use_bidirectional_attention": "vision", "pad_token_id": 0}
        settings = {"text_config": text, "vision_config": _GEMMA_TOWER}
    elif marker_ids:
        settings = {"text_config": settings, "vision_config": _QWEN_TOWER}
    if marker_ids:
        kind = kind.removesuffix("_text")
        settings |= {"image_token_id": marker_ids[1], "vision_start_token_id": marker_ids[0]}
    return transformers.AutoConfig.for_model(kind, **settings)
