"""Nemotron-3: a layer is one branch, of Mamba-2, of attention without RoPE, or of experts."""

from dataclasses import replace

from attention_service.layers.attention import Attention
from attention_service.layers.decoder import Decoder
from attention_service.layers.feed_forward import load_feed_forward
from attention_service.layers.loader import Loader
from attention_service.layers.mamba import Mamba
from attention_service.layers.prediction import PredictionBlock
from attention_service.layers.router import Scoring
from attention_service.layers.stack import Block


def _attention(loader: Loader, layer: int) -> Attention:
    return replace(Attention.load(loader, layer), rope=None)


def _block(loader: Loader, layer: int, scoring: Scoring) -> Block:
    checkpoint = loader.checkpoint
    if checkpoint.count("feed_forward_length", layer=layer):
        return None, load_feed_forward(loader, layer, scoring, "attn_norm")
    if checkpoint.count("attention.head_count_kv", layer=layer):
        return _attention(loader, layer), None
    return Mamba.load(loader, layer), None


def load(loader: Loader) -> Decoder:
    checkpoint = loader.checkpoint
    checkpoint.ignore("rope.dimension_count", "rope.freq_base")
    scoring = Scoring.read(checkpoint, sigmoid=True)

    def both_branches(layer: int) -> Block:
        experts = load_feed_forward(loader, layer, scoring, "post_attention_norm")
        return _attention(loader, layer), experts

    blocks = [_block(loader, layer, scoring) for layer in checkpoint.layers]
    prediction = PredictionBlock.load(loader, both_branches, in_states=True)
    return Decoder.load(loader, blocks, [], prediction=prediction)
