"""Qwen3 MoE: queries and keys are normalised head by head."""

from attention_service.models.layers import Decoder
from attention_service.models.loader import Loader


def load(loader: Loader) -> Decoder:
    scale = loader.head_dim**-0.5
    window = loader.checkpoint.get("qwen3moe.attention.sliding_window", int, 0)
    blocks = [
        (
            loader.attention(
                layer, adjacent_rope=False, scale=scale, head_norms=True, window=window
            ),
            loader.moe(layer),
        )
        for layer in loader.layers
    ]
    return loader.decoder(blocks)
