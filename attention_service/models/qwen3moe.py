"""Qwen3 MoE and Qwen3-VL MoE: queries and keys are normalised head by head."""

from attention_service.layers.attention import Attention
from attention_service.layers.decoder import Decoder
from attention_service.layers.feed_forward import load_feed_forward
from attention_service.layers.image_inputs import LaterRows, SumWithImages
from attention_service.layers.loader import Loader
from attention_service.layers.residuals import Junction, Sum
from attention_service.layers.router import Scoring


def load(loader: Loader) -> Decoder:
    window = loader.checkpoint.count("attention.sliding_window")
    blocks = [
        (
            Attention.load(loader, layer, qk_norm="head", window=window),
            load_feed_forward(loader, layer, Scoring()),
        )
        for layer in loader.checkpoint.layers
    ]
    junctions: list[Junction] = [Sum()] * (2 * len(blocks) + 1)
    for layer in range(1, min(loader.checkpoint.image_layers, len(blocks) + 1)):
        loader.host_inputs.append(rows := LaterRows(layer, loader.hidden))
        junctions[2 * layer] = SumWithImages(rows)
    return Decoder.load(loader, blocks, junctions=junctions)
