"""The encoder of Qwen3-VL, Qwen3.5 and their successors."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from attention_service.backends.vision.weights import Weights, patches_of, rotated

_ROPE_BASE = 10_000.0


def encode(weights: Weights, pixels: Tensor) -> Tensor:
    """From [height, width, 3] between 0 and 1. A token's rows for later layers follow its first."""
    file = weights.file
    mean, deviation = (
        pixels.new_tensor(file.get_list(f"clip.vision.image_{name}", float))
        for name in ("mean", "std")
    )
    values, places = patches_of((pixels - mean) / deviation, file.patch, file.merge)
    both_frames = weights["v.patch_embd.weight"] + weights["v.patch_embd.weight.1"]
    x = functional.linear(values, both_frames.flatten(1), weights["v.patch_embd.bias"])
    x += _learned_places(weights, places, [length // file.patch for length in pixels.shape[:2]])
    angles = weights.angles(places, file.width // file.heads, _ROPE_BASE).flatten(1)[:, None]
    token_width = file.width * file.merge**2
    later = []
    for block in file.blocks:
        x = _block(weights, f"v.blk.{block}", x, angles)
        if block in file.deepstack:
            name = f"v.deepstack.{block}"
            joined = weights.layer_norm(f"{name}.norm", x.view(-1, token_width))
            later.append(_projected(weights, f"{name}.fc1", f"{name}.fc2", joined))
    joined = weights.layer_norm("v.post_ln", x).view(-1, token_width)
    return torch.cat([_projected(weights, "mm.0", "mm.2", joined), *later], 1)


def _learned_places(weights: Weights, places: Tensor, size: list[int]) -> Tensor:
    table = weights["v.position_embd.weight"]
    side = math.isqrt(len(table))
    square = table.T.reshape(1, -1, side, side)
    stretched: Tensor = functional.interpolate(square, size, mode="bilinear", align_corners=True)
    return stretched[0, :, places[:, 0], places[:, 1]].T


def _attention(weights: Weights, name: str, x: Tensor, angles: Tensor) -> Tensor:
    all_heads = weights.linear(f"{name}.attn_qkv", weights.layer_norm(f"{name}.ln1", x))
    q, k, v = all_heads.view(len(x), 3, weights.file.heads, -1).unbind(1)
    heads = weights.attend(rotated(q, angles), rotated(k, angles), v)
    return weights.linear(f"{name}.attn_out", heads)


def _block(weights: Weights, name: str, x: Tensor, angles: Tensor) -> Tensor:
    x = x + _attention(weights, name, x, angles)
    inner = weights.linear(f"{name}.ffn_up", weights.layer_norm(f"{name}.ln2", x))
    return x + weights.linear(f"{name}.ffn_down", functional.gelu(inner, approximate="tanh"))


def _projected(weights: Weights, first: str, second: str, x: Tensor) -> Tensor:
    return weights.linear(second, functional.gelu(weights.linear(first, x)))
