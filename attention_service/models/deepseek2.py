"""DeepSeek-V2, V3 and R1, Kimi K2 and GLM-4.7-Flash: latent attention, and shared experts.

Early files lack some keys. Their models are then known by their shapes.
"""

import math
import re

from attention_service.layers.decoder import Decoder
from attention_service.layers.feed_forward import Scoring, load_feed_forward
from attention_service.layers.latent_attention import LatentAttention, LatentSizes
from attention_service.layers.loader import Loader
from attention_service.layers.rope import Rope, yarn_factor
from moesplit.checkpoint import Checkpoint

# Groups, and how many are kept, by hidden size and expert count.
_GROUPS = {(5120, 160): (8, 3), (7168, 256): (8, 4)}  # V2; V3 and R1


def _scoring(loader: Loader) -> Scoring:
    checkpoint = loader.checkpoint
    # Of these models, exactly those that score with a sigmoid have a correction bias.
    sigmoid = loader.has(f"blk.{checkpoint.moe_layers[0]}.exp_probs_b.bias")
    groups = _GROUPS.get((loader.hidden, checkpoint.size("expert_count")), (1, 1))
    if sigmoid:
        checkpoint.assume("deepseek2.expert_gating_func", "sigmoid scores")
    if groups[0] > 1:
        checkpoint.assume("deepseek2.expert_group_count", f"{groups[1]} of {groups[0]} groups")
    return Scoring.read(checkpoint, sigmoid, groups)


def _beta_fast(checkpoint: Checkpoint) -> float:
    """Kimi K2 needs 1, in its Instruct and Thinking forms. K2.5 and all others need the usual."""
    if checkpoint.size("expert_count") != 384 or re.search(
        r"(?i)k2\.\d", checkpoint.get("general.name", str, "")
    ):
        return 32.0
    checkpoint.assume("deepseek2.rope.scaling.yarn_beta_fast", "Kimi K2's value of 1")
    return 1.0


def load(loader: Loader) -> Decoder:
    checkpoint = loader.checkpoint
    sizes, scoring = LatentSizes.read(checkpoint), _scoring(loader)
    # With this key, YaRN sharpens whole scores instead of amplifying their rotary part.
    slope = checkpoint.get("deepseek2.rope.scaling.yarn_log_multiplier", float, 0.0)
    factor = yarn_factor(checkpoint)
    scale = (1 + slope * math.log(max(factor, 1))) ** 2 / math.sqrt(sizes.plain + sizes.rotary)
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
        Rope.read(checkpoint, sizes.rotary, beta_fast=_beta_fast(checkpoint), amplify=not slope),
    )
