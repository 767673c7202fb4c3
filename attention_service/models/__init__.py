"""The model families, by GGUF architecture."""

from attention_service.layers.decoder import Decoder
from attention_service.layers.loader import Loader
from attention_service.memory.footprint import ModelFootprint
from attention_service.models import (
    deepseek2,
    deepseek4,
    gemma4,
    glm4moe,
    glm5_next,
    gpt_oss,
    granitemoe,
    kimi_linear,
    minimax_m2,
    minimax_m3,
    mixtral,
    nemotron_h,
    olmoe,
    qwen2moe,
    qwen3moe,
    qwen3next,
    qwen4exp,
)
from attention_service.ops import Loading
from moesplit.weights.checkpoint import Checkpoint

_FAMILIES = {
    "deepseek2": deepseek2.load,
    "deepseek32": deepseek2.load,
    "deepseek4": deepseek4.load,
    "gemma4": gemma4.load,
    "glm-dsa": deepseek2.load,
    "glm4moe": glm4moe.load,
    "glm5-next": glm5_next.load,
    "gpt-oss": gpt_oss.load,
    "granitemoe": granitemoe.load,
    "kimi-k3": kimi_linear.load,
    "kimi-linear": kimi_linear.load,
    "llama": mixtral.load,
    "minimax-m2": minimax_m2.load,
    "minimax-m3": minimax_m3.load,
    "nemotron_h_moe": nemotron_h.load,
    "olmoe": olmoe.load,
    "qwen2moe": qwen2moe.load,
    "qwen35moe": qwen3next.load,
    "qwen3moe": qwen3moe.load,
    "qwen3next": qwen3next.load,
    "qwen3vlmoe": qwen3moe.load,
    "qwen4exp": qwen4exp.load,
}


def load_model(checkpoint: Checkpoint, ops: Loading) -> Decoder:
    loader = Loader(checkpoint, ops)
    model = _FAMILIES[checkpoint.architecture](loader)
    loader.refuse_leftovers()
    return model


def check_model(checkpoint: Checkpoint) -> ModelFootprint:
    """Finds whatever is wrong with the file's tensors and keys, without reading a matrix."""
    footprint = ModelFootprint()
    model = load_model(checkpoint, footprint)
    footprint.input_width = model.embed.width
    footprint.streams_width = model.streams * footprint.hidden
    if not footprint.token_bytes("f16"):
        raise checkpoint.error("has only recurrent layers, and none with attention")
    return footprint
