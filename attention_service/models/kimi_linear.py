"""Kimi Linear and Kimi K3: KDA in most layers, and latent attention without RoPE in the rest.

K3 adds a gate to that attention, narrow experts, and a mix of saved residuals.
"""

from dataclasses import replace

from attention_service.layers.decoder import Decoder
from attention_service.layers.feed_forward import load_feed_forward
from attention_service.layers.kda import Kda, is_kda
from attention_service.layers.latent_attention import LatentAttention, LatentSizes
from attention_service.layers.loader import Loader
from attention_service.layers.residuals import SavedResiduals
from attention_service.layers.router import Scoring


def _attention(loader: Loader, layer: int, sizes: LatentSizes) -> LatentAttention:
    plain = LatentAttention.load(loader, layer, sizes, (sizes.plain + sizes.rotary) ** -0.5)
    name = f"blk.{layer}.attn_gate"
    if not loader.has(f"{name}.weight"):
        return plain
    heads = loader.checkpoint.size("attention.head_count", layer=layer)
    return replace(plain, gate=loader.linear(name, heads * sizes.value, loader.hidden))


def load(loader: Loader) -> Decoder:
    checkpoint = loader.checkpoint
    checkpoint.ignore("rope.freq_base")
    sizes = LatentSizes.read(checkpoint)
    scoring = Scoring.read(checkpoint, sigmoid=True)
    if checkpoint.architecture == "kimi-linear":
        scoring = replace(scoring, renormalize=True)
    blocks = [
        (
            Kda.load(loader, layer) if is_kda(loader, layer) else _attention(loader, layer, sizes),
            load_feed_forward(loader, layer, scoring),
        )
        for layer in checkpoint.layers
    ]
    period = checkpoint.count("attn_res.block_size")
    return Decoder.load(
        loader, blocks, [], SavedResiduals.load_all(loader, period) if period else ()
    )
