"""GLM-4.5 and its successors: DeepSeek's experts, and half of each head rotated."""

from attention_service.layers.attention import Attention
from attention_service.layers.decoder import Decoder
from attention_service.layers.feed_forward import load_feed_forward
from attention_service.layers.loader import Loader
from attention_service.layers.prediction import PredictionBlock
from attention_service.layers.router import Scoring
from attention_service.layers.stack import Block


def load(loader: Loader) -> Decoder:
    scoring = Scoring.read(loader.checkpoint, sigmoid=True)
    normalized = loader.has("blk.0.attn_q_norm.weight")  # GLM-4.5-Air is not

    def block(layer: int) -> Block:
        return (
            Attention.load(loader, layer, qk_norm="head" if normalized else None),
            load_feed_forward(loader, layer, scoring, "post_attention_norm"),
        )

    blocks = list(map(block, loader.checkpoint.layers))
    return Decoder.load(loader, blocks, prediction=PredictionBlock.load(loader, block))
