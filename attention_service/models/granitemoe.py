"""Granite 3 MoE: Llama's layout with four extra scales, and in some models a shared expert."""

from attention_service.layers.attention import Attention, head_size
from attention_service.layers.decoder import Decoder
from attention_service.layers.feed_forward import load_feed_forward
from attention_service.layers.loader import Loader
from attention_service.layers.router import Scoring


def load(loader: Loader) -> Decoder:
    number = loader.checkpoint.number
    scale = number("attention.scale", head_size(loader.checkpoint) ** -0.5)
    blocks = [
        (
            Attention.load(loader, layer, adjacent_rope=True, scale=scale),
            load_feed_forward(loader, layer, Scoring()),
        )
        for layer in loader.checkpoint.layers
    ]
    return Decoder.load(
        loader,
        blocks,
        embedding_scale=number("embedding_scale", 1.0),
        residual_scale=number("residual_scale", 1.0),
        logit_divisor=number("logit_scale", 1.0),
    )
