"""Mixtral, which GGUF files under Llama's architecture."""

from attention_service.layers.attention import Attention
from attention_service.layers.decoder import Decoder
from attention_service.layers.feed_forward import load_feed_forward
from attention_service.layers.loader import Loader
from attention_service.layers.router import Scoring


def load(loader: Loader) -> Decoder:
    window = loader.checkpoint.count("attention.sliding_window")
    blocks = [
        (
            Attention.load(loader, layer, adjacent_rope=True, window=window),
            load_feed_forward(loader, layer, Scoring()),
        )
        for layer in loader.checkpoint.layers
    ]
    return Decoder.load(loader, blocks)
