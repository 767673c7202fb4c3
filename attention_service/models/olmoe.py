"""OLMoE: queries and keys are normalised whole, and weights are not renormalised."""

from attention_service.layers.attention import Attention
from attention_service.layers.decoder import Decoder
from attention_service.layers.feed_forward import load_feed_forward
from attention_service.layers.loader import Loader
from attention_service.layers.router import Scoring


def load(loader: Loader) -> Decoder:
    blocks = [
        (
            Attention.load(loader, layer, qk_norm="whole"),
            load_feed_forward(loader, layer, Scoring(renormalize=False)),
        )
        for layer in loader.checkpoint.layers
    ]
    return Decoder.load(loader, blocks)
