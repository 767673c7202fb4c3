"""MiniMax-M3: each KV head attends to the blocks of positions that an indexer chooses for it."""

from attention_service.layers.attention import Attention
from attention_service.layers.decoder import Decoder
from attention_service.layers.feed_forward import load_feed_forward
from attention_service.layers.indexer import GroupIndexer
from attention_service.layers.loader import Loader
from attention_service.layers.router import Scoring


def load(loader: Loader) -> Decoder:
    checkpoint = loader.checkpoint
    scoring = Scoring.read(checkpoint, sigmoid=True)
    usual = [layer in checkpoint.moe_layers for layer in checkpoint.layers]
    is_indexed = checkpoint.switches("attention.indexer.types", usual)
    blocks = []
    for layer in checkpoint.layers:
        indexer = GroupIndexer.by_best_keys(loader, layer) if is_indexed[layer] else None
        attention = Attention.load(loader, layer, qk_norm="head", indexer=indexer)
        blocks.append((attention, load_feed_forward(loader, layer, scoring)))
    return Decoder.load(loader, blocks)
