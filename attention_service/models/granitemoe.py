"""Granite 3 MoE: Llama's layout with four extra scales."""

from attention_service.models.layers import Decoder
from attention_service.models.loader import Loader


def load(loader: Loader) -> Decoder:
    number = loader.checkpoint.number
    scale = number("attention.scale", loader.head_dim**-0.5)
    blocks = [
        (loader.attention(layer, adjacent_rope=True, scale=scale), loader.moe(layer))
        for layer in loader.layers
    ]
    return loader.decoder(
        blocks,
        embedding_scale=number("embedding_scale", 1.0),
        residual_scale=number("residual_scale", 1.0),
        logit_divisor=number("logit_scale", 1.0),
    )
