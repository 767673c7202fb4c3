"""Qwen3-Next, Qwen3.5 and 3.6: Gated DeltaNet in most layers, and gated attention in the rest.

Qwen3.5's RoPE has sections for images, which for text all take the same position.
"""

from attention_service.layers.attention import Attention
from attention_service.layers.decoder import Decoder
from attention_service.layers.delta_net import DeltaNet
from attention_service.layers.feed_forward import load_feed_forward
from attention_service.layers.loader import Loader
from attention_service.layers.prediction import PredictionBlock
from attention_service.layers.router import Scoring
from attention_service.layers.stack import Block


def load(loader: Loader) -> Decoder:
    checkpoint = loader.checkpoint
    architecture = checkpoint.architecture
    # Only Ollama's files have these two keys.
    tiled = checkpoint.get(
        f"{architecture}.ssm.v_head_reordered", bool, architecture == "qwen35moe"
    )
    scoring = Scoring(renormalize=checkpoint.get(f"{architecture}.norm_top_k_prob", bool, True))

    def block(layer: int) -> Block:
        is_recurrent = any(loader.has(f"blk.{layer}.ssm_{name}") for name in ("a", "out.weight"))
        return (
            DeltaNet.load(loader, layer, tiled)
            if is_recurrent and layer in checkpoint.layers
            else Attention.load(loader, layer, qk_norm="head", gated=True),
            load_feed_forward(loader, layer, scoring, "post_attention_norm", gated_shared=True),
        )

    blocks = list(map(block, checkpoint.layers))
    prediction = PredictionBlock.load(loader, block, in_states=True)
    return Decoder.load(loader, blocks, prediction=prediction)
