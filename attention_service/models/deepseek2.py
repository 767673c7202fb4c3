"""DeepSeek-V2, V3 and R1, Kimi K2 and GLM-4.7-Flash: latent attention, and shared experts.

DeepSeek-V3.2 and GLM-5 add an indexer, which makes attention sparse.

Early files lack some keys. Their models are then known by their shapes.
"""

import math
import re

from attention_service.layers.decoder import Decoder
from attention_service.layers.feed_forward import load_feed_forward
from attention_service.layers.indexer import Indexer
from attention_service.layers.latent_attention import LatentAttention, LatentSizes
from attention_service.layers.loader import Loader
from attention_service.layers.prediction import PredictionBlock
from attention_service.layers.rope import Rope, yarn_factor
from attention_service.layers.router import Scoring
from attention_service.layers.stack import Block
from moesplit.weights.checkpoint import Checkpoint

# Groups, and how many are kept, by hidden size and expert count.
_GROUPS = {(5120, 160): (8, 3), (7168, 256): (8, 4)}  # V2; V3 and R1
_GLM_5_2_CONTEXT = 1 << 20


def _scoring(loader: Loader) -> Scoring:
    checkpoint = loader.checkpoint
    # Of these models, exactly those that score with a sigmoid have a correction bias.
    sigmoid = loader.has(f"blk.{checkpoint.moe_layers[0]}.exp_probs_b.bias")
    groups = _GROUPS.get((loader.hidden, checkpoint.size("expert_count")), (1, 1))
    if sigmoid:
        checkpoint.assume(f"{checkpoint.architecture}.expert_gating_func", "sigmoid scores")
    if groups[0] > 1:
        checkpoint.assume(
            f"{checkpoint.architecture}.expert_group_count", f"{groups[1]} of {groups[0]} groups"
        )
    return Scoring.read(checkpoint, sigmoid, groups)


def _beta_fast(checkpoint: Checkpoint) -> float:
    """Kimi K2 needs 1, in its Instruct and Thinking forms. K2.5 and all others need the usual."""
    if checkpoint.size("expert_count") != 384 or re.search(
        r"(?i)k2\.\d", checkpoint.get("general.name", str, "")
    ):
        return 32.0
    checkpoint.assume(
        f"{checkpoint.architecture}.rope.scaling.yarn_beta_fast", "Kimi K2's value of 1"
    )
    return 1.0


def _indexed_layers(loader: Loader) -> list[int]:
    """Those with an indexer of their own. The others share the latest one's choice."""
    checkpoint = loader.checkpoint
    stored = [n for n in checkpoint.layers if loader.has(f"blk.{n}.indexer.attn_k.weight")]
    if not stored:
        _warn_if_sparse(checkpoint)
        return []
    usual = [layer in stored for layer in checkpoint.layers]
    key = "attention.indexer.types"
    if (
        all(usual)
        and checkpoint.architecture == "glm-dsa"
        and checkpoint.size("context_length") >= _GLM_5_2_CONTEXT
    ):
        # Its early files have a copy in the layers that share.
        checkpoint.assume(f"glm-dsa.{key}", "GLM-5.2's indexers, in every fourth layer")
        usual = [layer < 2 or layer % 4 == 2 for layer in checkpoint.layers]
    own = checkpoint.switches(key, usual)
    if not own[0]:
        raise checkpoint.error("has no indexer in its first layer, though later layers have one")
    for layer in checkpoint.layers:
        if not own[layer]:
            loader.skip(
                name for name in checkpoint.tensors if name.startswith(f"blk.{layer}.indexer.")
            )
    return [layer for layer in checkpoint.layers if own[layer]]


def _warn_if_sparse(checkpoint: Checkpoint) -> None:
    """Early files of DeepSeek-V3.2 call themselves deepseek2, so only the name tells."""
    name = checkpoint.get("general.name", str, "")
    if checkpoint.architecture != "deepseek2" or re.search(r"(?i)deepseek.v3\.2", name):
        top_k = checkpoint.size("attention.indexer.top_k", 2048)
        checkpoint.warn(
            "lacks the weights of its indexer, so it runs as plain MLA, which is exact up to "
            f"{top_k} tokens and approximate beyond"
        )


def load(loader: Loader) -> Decoder:
    checkpoint = loader.checkpoint
    sizes = LatentSizes.read(checkpoint)
    scoring = _scoring(loader)
    # With this key, YaRN sharpens whole scores instead of amplifying their rotary part.
    slope = checkpoint.get(
        f"{checkpoint.architecture}.rope.scaling.yarn_log_multiplier", float, 0.0
    )
    factor = yarn_factor(checkpoint)
    scale = (1 + slope * math.log(max(factor, 1))) ** 2 / math.sqrt(sizes.plain + sizes.rotary)
    adjacent = checkpoint.architecture == "glm-dsa"
    indexed = _indexed_layers(loader)

    def block(layer: int) -> Block:
        is_own = layer in indexed or (bool(indexed) and layer == checkpoint.prediction_layer)
        indexer = Indexer.load(loader, layer, adjacent) if is_own else None
        return (
            LatentAttention.load(loader, layer, sizes, scale, indexer, bool(indexed)),
            load_feed_forward(loader, layer, scoring),
        )

    blocks = list(map(block, checkpoint.layers))
    rope = Rope.read(checkpoint, sizes.rotary, beta_fast=_beta_fast(checkpoint), amplify=not slope)
    return Decoder.load(loader, blocks, [rope], prediction=PredictionBlock.load(loader, block))
