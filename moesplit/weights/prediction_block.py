"""Finds a model's block for multi-token prediction, in its own file or in an mtp-*.gguf."""

import logging
from contextlib import suppress

from moesplit.errors import MoesplitError
from moesplit.weights.checkpoint import Checkpoint
from moesplit.weights.companions import find_companion
from moesplit.weights.expert_layers import ExpertLayer

log = logging.getLogger(__name__)

FAMILIES = (
    *("deepseek2", "deepseek32", "deepseek4", "glm-dsa", "glm4moe", "glm5-next"),
    *("nemotron_h_moe", "qwen35moe", "qwen3next", "qwen4exp"),
)
# What a separate file has for the block alone, under the names of the model's own.
_LAST_STEPS = {
    "output_norm.weight": "shared_head_norm.weight",
    **{f"output_hc_{part}.weight": f"hc_head_{part}.weight" for part in ("fn", "base", "scale")},
}


def with_prediction_block(model: Checkpoint) -> Checkpoint | None:
    """A copy that uses it, or None if there is none. Raises MoesplitError for a damaged one."""
    if model.architecture not in FAMILIES:
        return None
    checkpoint = model.copy()
    layer = len(checkpoint.layers)
    sign = f"blk.{layer}.nextn.eh_proj.weight"
    if checkpoint.count("nextn_predict_layers"):
        with suppress(MoesplitError):  # a node may lack the parts that it does not need
            checkpoint.seek(layer, sign)
    if sign not in checkpoint.tensors:
        path = find_companion(checkpoint.path, "mtp")
        if path is None:
            return None
        _adopt(checkpoint, Checkpoint(path), layer)
    checkpoint.prediction_layer = layer
    ExpertLayer.find(checkpoint, layer)
    return checkpoint


def _adopt(checkpoint: Checkpoint, other: Checkpoint, layer: int) -> None:
    prefix = f"blk.{layer}."
    is_alike = other.architecture == checkpoint.architecture and all(
        other.count(key) == checkpoint.count(key) for key in ("embedding_length", "expert_count")
    )
    ours, theirs = (each.metadata.get("tokenizer.ggml.tokens") for each in (checkpoint, other))
    if (
        not is_alike
        or theirs not in (None, ours)
        or f"{prefix}nextn.eh_proj.weight" not in other.tensors
    ):
        raise other.error(f"belongs to another model than {checkpoint.path.name}")
    names = {
        f"{prefix}nextn.{new}": old for old, new in _LAST_STEPS.items() if old in other.tensors
    }
    checkpoint.adopt(
        other, names | {name: name for name in other.tensors if name.startswith(prefix)}
    )
    for key, own in checkpoint.metadata.items():  # those with an entry for each layer
        longer = other.metadata.get(key)
        if isinstance(own, list) and isinstance(longer, list) and len(own) == layer:
            checkpoint.metadata[key] = own + longer[layer:]
    log.info("taking the prediction block from %s", other.path)
