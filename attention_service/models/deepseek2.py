"""DeepSeek-V2, V3 and R1, Kimi K2 and GLM-4.7-Flash: latent attention, and shared experts.

Early files lack some keys. Their models are then known by their shapes.
"""

import math

from attention_service.layers.decoder import Decoder
from attention_service.layers.feed_forward import Scoring, load_feed_forward
from attention_service.layers.latent_attention import LatentAttention, LatentSizes
from attention_service.layers.loader import Loader
from attention_service.layers.rope import Rope, yarn_factor

# Groups, and how many are kept, by hidden size and expert count.
_GROUPS = {(5120, 160): (8, 3), (7168, 256): (8, 4)}  # V2; V3 and R1


def _scoring(loader: Loader) -> Scoring:
    checkpoint = loader.checkpoint
    # Of these models, exactly those that score with a sigmoid have a correction bias.
    sigmoid = loader.has(f"blk.{checkpoint.moe_layers[0]}.exp_probs_b.bias")
    groups = _GROUPS.get((loader.hidden, checkpoint.size("expert_count")), (1, 1))
    return Scoring.read(checkpoint, sigmoid, groups)


def load(loader: Loader) -> Decoder:
    checkpoint = loader.checkpoint
    sizes, scoring = LatentSizes.read(checkpoint), _scoring(loader)
    # With this key, YaRN sharpens whole scores instead of amplifying their rotary part.
    slope = checkpoint.get("deepseek2.rope.scaling.yarn_log_multiplier", float, 0.0)
    factor = yarn_factor(checkpoint)
    scale = (1 + slope * math.log(max(factor, 1))) ** 2 / math.sqrt(sizes.plain + sizes.rotary)
    first_kimi = checkpoint.size("expert_count") == 384 and factor == 32
    blocks = [
        (
            LatentAttention.load(loader, layer, sizes, scale),
            load_feed_forward(loader, layer, scoring),
        )
        for layer in loader.checkpoint.layers
    ]
    return Decoder.load(
        loader,
        blocks,
        Rope.read(
            checkpoint, sizes.rotary, beta_fast=1.0 if first_kimi else 32.0, amplify=not slope
        ),
    )
