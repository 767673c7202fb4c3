"""GLM-5.3-Flash: Kimi Linear's layers, DeepSeek-V4's streams, and an indexer of pooled keys."""

from dataclasses import replace

from attention_service.layers.decoder import Decoder
from attention_service.layers.feed_forward import load_feed_forward
from attention_service.layers.indexer import Indexer
from attention_service.layers.kda import Kda, is_kda
from attention_service.layers.latent_attention import LatentAttention, LatentSizes
from attention_service.layers.loader import Loader
from attention_service.layers.prediction import PredictionBlock
from attention_service.layers.residuals import Junction
from attention_service.layers.router import Scoring
from attention_service.layers.stack import Block
from attention_service.layers.streams import LastRead, SinkhornStreams, stream_count
from attention_service.ops import Grouping
from moesplit.weights.foreign_keys import refusal_of


def _attention(loader: Loader, layer: int, has_indexer: bool) -> LatentAttention:
    checkpoint = loader.checkpoint
    sizes = LatentSizes.read(checkpoint)
    pooled = checkpoint.size("attention.indexer.kpool")
    indexer = None
    if has_indexer:
        indexer = Indexer.load(loader, layer, pooled=pooled)
    else:
        loader.skip(name for name in checkpoint.tensors if name.startswith(f"blk.{layer}.indexer"))
    scale = (sizes.plain + sizes.rotary) ** -0.5
    plain = LatentAttention.load(
        loader, layer, sizes, scale, indexer, sparse=True, epsilon=loader.epsilon
    )
    return replace(plain, grouping=Grouping(pooled))


def load(loader: Loader) -> Decoder:
    checkpoint = loader.checkpoint
    checkpoint.ignore("rope.freq_base")
    tail_key = "glm5-next.attention.indexer.kpool_select_tail"
    if not checkpoint.get(tail_key, bool, True):  # the first tokens would see nothing
        raise checkpoint.error(refusal_of(tail_key))
    scoring = Scoring.read(checkpoint, sigmoid=True)
    own = checkpoint.switches("attention.indexer.types", [True] * len(checkpoint.layers))
    attending = [layer for layer in checkpoint.layers if not is_kda(loader, layer)]
    if attending and not own[attending[0]]:
        raise checkpoint.error("has no indexer in its first attention layer")
    blocks = []
    junctions: list[Junction] = []
    for layer in checkpoint.layers:
        mixer = (
            _attention(loader, layer, own[layer]) if layer in attending else Kda.load(loader, layer)
        )
        blocks.append((mixer, load_feed_forward(loader, layer, scoring)))
        junctions += SinkhornStreams.load_block(loader, layer)

    def without_streams(layer: int) -> Block:
        return _attention(loader, layer, True), load_feed_forward(loader, layer, scoring)

    streams = stream_count(loader)
    junctions.append(LastRead(streams))
    prediction = PredictionBlock.load(loader, without_streams, in_states=True)
    return Decoder.load(loader, blocks, [], junctions, prediction=prediction, streams=streams)
