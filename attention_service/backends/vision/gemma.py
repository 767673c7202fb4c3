"""The encoder of Gemma 4."""

import math

from torch import Tensor
from torch.nn import functional

from attention_service.backends.vision.weights import Weights, patches_of, rotated

_ROPE_BASE = 100.0


def encode(weights: Weights, pixels: Tensor) -> Tensor:
    """From [height, width, 3] between 0 and 1."""
    file = weights.file
    values, places = patches_of(2 * pixels - 1, file.patch, file.merge)
    by_column, by_row = weights["v.position_embd.weight"]
    if max(pixels.shape[:2]) // file.patch > len(by_row):
        raise file.error(f"has places for only {len(by_row)} patches along a side")
    x = functional.linear(values, weights["v.patch_embd.weight"].flatten(1))
    x += by_column[places[:, 1]] + by_row[places[:, 0]]
    head_size = len(weights["v.blk.0.attn_q_norm.weight"])
    angles = weights.angles(places.flip(1), head_size, _ROPE_BASE)[:, None]
    for block in file.blocks:
        x = _block(weights, f"v.blk.{block}", x, angles, head_size)
    x = x.view(-1, file.merge**2, file.width).mean(1) * math.sqrt(file.width)
    if "v.std_bias" in weights:
        x = (x - weights["v.std_bias"]) * weights["v.std_scale"]
    return weights.linear("mm.input_projection", weights.rms_norm(None, x))


def _block(weights: Weights, name: str, x: Tensor, angles: Tensor, head_size: int) -> Tensor:
    h = weights.rms_norm(f"{name}.ln1", x)
    q, k, v = (
        weights.linear(f"{name}.attn_{role}", h).view(len(x), -1, head_size) for role in "qkv"
    )
    q, k = (  # each half of a head turns with one coordinate
        rotated(weights.rms_norm(norm, each).view(*each.shape[:2], 2, -1), angles).flatten(2)
        for norm, each in ((f"{name}.attn_q_norm", q), (f"{name}.attn_k_norm", k))
    )
    heads = weights.attend(q, k, weights.rms_norm(None, v), scale=1.0)
    x = x + weights.rms_norm(f"{name}.attn_post_norm", weights.linear(f"{name}.attn_out", heads))
    h = weights.rms_norm(f"{name}.ln2", x)
    gate = functional.gelu(weights.linear(f"{name}.ffn_gate", h), approximate="tanh")
    y = weights.linear(f"{name}.ffn_down", gate * weights.linear(f"{name}.ffn_up", h))
    return x + weights.rms_norm(f"{name}.ffn_post_norm", y)
