"""The model families, by GGUF architecture."""

from attention_service.layers.decoder import Decoder
from attention_service.layers.loader import Loader
from attention_service.memory.footprint import ModelFootprint
from attention_service.models import (
    deepseek2,
    gemma4,
    glm4moe,
    gpt_oss,
    granitemoe,
    minimax_m2,
    mixtral,
    olmoe,
    qwen2moe,
    qwen3moe,
    qwen3next,
)
from attention_service.ops import Loading
from moesplit.weights.checkpoint import Checkpoint

_FAMILIES = {
    "deepseek2": deepseek2.load,
    "deepseek32": deepseek2.load,
    "gemma4": gemma4.load,
    "glm-dsa": deepseek2.load,
    "glm4moe": glm4moe.load,
    "gpt-oss": gpt_oss.load,
    "granitemoe": granitemoe.load,
    "llama": mixtral.load,
    "minimax-m2": minimax_m2.load,
    "olmoe": olmoe.load,
    "qwen2moe": qwen2moe.load,
    "qwen35moe": qwen3next.load,
    "qwen3moe": qwen3moe.load,
    "qwen3next": qwen3next.load,
}


def load_model(checkpoint: Checkpoint, ops: Loading) -> Decoder:
    loader = Loader(checkpoint, ops)
    model = _FAMILIES[checkpoint.architecture](loader)
    loader.refuse_leftovers()
    return model


def check_model(checkpoint: Checkpoint) -> ModelFootprint:
    """Finds whatever is wrong with the file's tensors and keys, without reading a matrix."""
    footprint = ModelFootprint()
    load_model(checkpoint, footprint)
    return footprint
