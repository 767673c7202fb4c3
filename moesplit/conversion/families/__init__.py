"""For each model family, its GGUF metadata and where each tensor comes from."""

from moesplit.conversion.families import (
    deepseek,
    deepseek4,
    gemma,
    gpt_oss,
    granite,
    indexed,
    kda,
    minimax_m3,
    mixtral,
    nemotron,
    qwen,
    qwen4,
    qwen_hybrid,
)
from moesplit.conversion.families.base import Family
from moesplit.conversion.settings import JsonFile

_BY_MODEL_TYPE: dict[str, type[Family]] = {
    "deepseek_v2": deepseek.DeepseekV2,
    "deepseek_v3": deepseek.DeepseekV3,
    "deepseek_v32": indexed.DeepseekV32,
    "deepseek_v4": deepseek4.DeepseekV4,
    "gemma4": gemma.Gemma4,
    "gemma4_text": gemma.Gemma4,
    "glm4_moe": deepseek.Glm4Moe,
    "glm4_moe_lite": deepseek.Glm4MoeLite,
    "glm5_next": kda.Glm5Next,
    "glm5_next_text": kda.Glm5Next,
    "glm_moe_dsa": indexed.GlmDsa,
    "gpt_oss": gpt_oss.GptOss,
    "granitemoe": granite.GraniteMoe,
    "granitemoeshared": granite.GraniteMoe,
    "kimi_k2": deepseek.DeepseekV3,
    "kimi_linear": kda.KimiLinear,
    "minimax_m2": mixtral.MiniMaxM2,
    "minimax_m3_vl": minimax_m3.MiniMaxM3,
    "mixtral": mixtral.Mixtral,
    "nemotron_h": nemotron.NemotronH,
    "olmoe": qwen.Olmoe,
    "qwen2_moe": qwen.Qwen2Moe,
    "qwen3_5_moe": qwen_hybrid.Qwen35Moe,
    "qwen3_5_moe_text": qwen_hybrid.Qwen35Moe,
    "qwen3_moe": qwen.Qwen3Moe,
    "qwen3_next": qwen_hybrid.Qwen3Next,
    "qwen3_vl_moe": qwen.Qwen3VlMoe,
    "qwen3_vl_moe_text": qwen.Qwen3VlMoe,
    "qwen4_exp": qwen4.Qwen4Exp,
    "qwen4_exp_text": qwen4.Qwen4Exp,
    "qwen4_moe": qwen4.Qwen4Moe,
    "qwen4_moe_text": qwen4.Qwen4Moe,
}


def family_of(config: JsonFile) -> Family:
    kind = config.get("model_type", str)
    if kind not in _BY_MODEL_TYPE:
        raise config.error(
            f"has the unsupported architecture {kind!r}; "
            f"moesplit converts {', '.join(_BY_MODEL_TYPE)}"
        )
    method = config.get("quantization_config", dict, {}).get("quant_method")
    if method not in (None, "fp8", "mxfp4"):
        raise config.error(
            f"is quantised with {method!r:.40}, which cannot be converted; use the model's BF16 "
            "checkpoint, or a GGUF file"
        )
    return _BY_MODEL_TYPE[kind](_text_settings(config))


def _text_settings(config: JsonFile) -> JsonFile:
    """A multimodal model nests them, but the output head and its end tokens are the wrapper's."""
    outer = {key: value for key, value in config.values.items() if value is not None}
    own = {key: outer[key] for key in ("tie_word_embeddings", "eos_token_id") if key in outer}
    text = config.values | config.section("text_config").values
    # N-grams end at the text model's own end token.
    return JsonFile(config.path, text | {"ple_eos_token_id": text.get("eos_token_id")} | own)
