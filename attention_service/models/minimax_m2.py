"""MiniMax-M2: queries and keys are normalised whole, and half of each head is rotated."""

from dataclasses import replace

from attention_service.layers.attention import Attention
from attention_service.layers.decoder import Decoder
from attention_service.layers.feed_forward import load_feed_forward
from attention_service.layers.loader import Loader
from attention_service.layers.router import Scoring


def load(loader: Loader) -> Decoder:
    scoring = replace(Scoring.read(loader.checkpoint, sigmoid=True), renormalize=True)
    blocks = [
        (Attention.load(loader, layer, qk_norm="whole"), load_feed_forward(loader, layer, scoring))
        for layer in loader.checkpoint.layers
    ]
    return Decoder.load(loader, blocks)
