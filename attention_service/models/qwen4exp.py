"""Qwen3.8-Flash-Next and Qwen4: Qwen3.5 with residual streams, n-gram embeddings and an indexer."""

from collections.abc import Sequence
from dataclasses import replace

from attention_service.layers.attention import Attention, head_size
from attention_service.layers.decoder import Decoder
from attention_service.layers.delta_net import DeltaNet
from attention_service.layers.feed_forward import load_feed_forward
from attention_service.layers.indexer import GroupIndexer
from attention_service.layers.loader import Loader
from attention_service.layers.ngrams import NgramLayer
from attention_service.layers.prediction import PredictionBlock
from attention_service.layers.rope import Rope
from attention_service.layers.router import Scoring
from attention_service.layers.stack import Block
from attention_service.layers.streams import GatedStreams, stream_count


def _ratio(loader: Loader, layer: int) -> int:
    return loader.checkpoint.count("attention.compress_ratios", layer=layer)


def _mixer(loader: Loader, layer: int, ratios: list[int]) -> DeltaNet | Attention:
    if loader.has(f"blk.{layer}.ssm_a") and layer in loader.checkpoint.layers:
        return replace(DeltaNet.load(loader, layer, tiled=True, has_norm=False), sigmoid_gate=True)
    indexer = None
    if ratio := _ratio(loader, layer):
        indexer = GroupIndexer.by_means(loader, layer, ratio, 1 + ratios.index(ratio))
    else:
        loader.skip(
            name for name in loader.checkpoint.tensors if name.startswith(f"blk.{layer}.indexer.")
        )
    return Attention.load(
        loader, layer, qk_norm="head", gated=True, has_norm=False, indexer=indexer
    )


def load(loader: Loader) -> Decoder:
    checkpoint = loader.checkpoint
    checkpoint.ignore("attention.recurrent_layers")  # the tensors say the same
    streams = stream_count(loader)
    ratios = sorted({_ratio(loader, layer) for layer in checkpoint.moe_layers} - {0})
    with_ngrams = checkpoint.get_list("qwen4exp.ple.layers", int, [])
    if len(with_ngrams) > 1:
        raise checkpoint.error("has n-gram embeddings in several layers, but hashes for only one")

    def block(layer: int) -> Block:
        feed_forward = load_feed_forward(loader, layer, Scoring(), norm=None, gated_shared=True)
        return _mixer(loader, layer, ratios), feed_forward

    def junctions(layers: Sequence[int], last: str) -> list[GatedStreams]:
        within = []
        for layer in layers:
            ngrams = NgramLayer.load(loader, layer, streams) if layer in with_ngrams else None
            within.append(GatedStreams.load(loader, f"blk.{layer}.hc_attn", ngrams=ngrams))
            within.append(GatedStreams.load(loader, f"blk.{layer}.hc_ffn"))
        return [*within, GatedStreams.load(loader, last, writes=False)]

    blocks = list(map(block, checkpoint.layers))
    own = junctions(checkpoint.layers, "output_hc")
    prediction = PredictionBlock.load(
        loader, block, True, streams, lambda n: junctions([n], f"blk.{n}.nextn.hc_head")
    )
    rope = Rope.read(checkpoint, head_size(checkpoint))
    ropes = [rope, *(replace(rope, lag=ratio - 1) for ratio in ratios)]
    return Decoder.load(
        loader, blocks, ropes, own, prediction=prediction, streams=streams, has_norm=False
    )
