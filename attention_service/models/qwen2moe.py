"""Qwen1.5 and Qwen2 MoE: a gated shared expert, and weights that are not renormalised."""

from attention_service.layers.attention import Attention
from attention_service.layers.decoder import Decoder
from attention_service.layers.feed_forward import load_feed_forward
from attention_service.layers.loader import Loader
from attention_service.layers.router import Scoring


def load(loader: Loader) -> Decoder:
    blocks = [
        (
            Attention.load(loader, layer),
            load_feed_forward(loader, layer, Scoring(renormalize=False), gated_shared=True),
        )
        for layer in loader.checkpoint.layers
    ]
    return Decoder.load(loader, blocks)
