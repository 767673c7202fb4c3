"""The model families, by GGUF architecture."""

from attention_service.models import granitemoe, qwen3moe
from attention_service.models.layers import Decoder
from attention_service.models.loader import Loader
from attention_service.ops import Ops
from moesplit.checkpoint import Checkpoint

_FAMILIES = {"granitemoe": granitemoe.load, "qwen3moe": qwen3moe.load}


def load_model(checkpoint: Checkpoint, ops: Ops) -> Decoder:
    loader = Loader(checkpoint, ops)
    model = _FAMILIES[checkpoint.architecture](loader)
    loader.refuse_leftovers()
    return model
