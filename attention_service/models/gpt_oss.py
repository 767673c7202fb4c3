"""gpt-oss: attention sinks, and a window in every other layer.

Its experts have biases and a clamped activation, which is the business of the nodes.
"""

from attention_service.layers.attention import Attention, head_size
from attention_service.layers.decoder import Decoder
from attention_service.layers.feed_forward import load_feed_forward
from attention_service.layers.loader import Loader
from attention_service.layers.rope import Rope
from attention_service.layers.router import Scoring


def load(loader: Loader) -> Decoder:
    checkpoint = loader.checkpoint
    window = checkpoint.size("attention.sliding_window")
    blocks = [
        (
            Attention.load(loader, layer, window=0 if layer % 2 else window, sinks=True),
            load_feed_forward(loader, layer, Scoring(), "post_attention_norm"),
        )
        for layer in loader.checkpoint.layers
    ]
    return Decoder.load(
        loader, blocks, [Rope.read(checkpoint, head_size(checkpoint), round_bounds=False)]
    )
