"""DeepSeek-V4: compressed attention and residual streams. Its first layers route by token id."""

from collections.abc import Sequence

from attention_service.layers.attention import head_size
from attention_service.layers.compressed_attention import CompressedAttention, Ropes
from attention_service.layers.decoder import Decoder
from attention_service.layers.feed_forward import load_feed_forward
from attention_service.layers.loader import Loader
from attention_service.layers.prediction import PredictionBlock
from attention_service.layers.residuals import Junction
from attention_service.layers.rope import Rope
from attention_service.layers.router import Scoring
from attention_service.layers.stack import Block
from attention_service.layers.streams import LastRead, SinkhornStreams, stream_count


def load(loader: Loader) -> Decoder:
    checkpoint = loader.checkpoint
    loader.skip(name for name in checkpoint.tensors if ".exp_probs_b_vl." in name)  # for images
    narrowest = min(head_size(checkpoint), checkpoint.size("attention.indexer.key_length"))
    ropes = Ropes(
        Rope.read(checkpoint, narrowest, is_scaled=False),
        Rope.read(checkpoint, narrowest, base_key="attention.compress_rope_freq_base"),
    )
    scoring = Scoring.read(checkpoint, sigmoid=False)

    def block(layer: int) -> Block:
        attention = CompressedAttention.load(loader, layer, ropes)
        if attention.pooler and layer == checkpoint.prediction_layer:
            raise checkpoint.error("compresses keys in its prediction block")
        return attention, load_feed_forward(loader, layer, scoring)

    def junctions(layers: Sequence[int], last: str) -> list[Junction]:
        within = [each for layer in layers for each in SinkhornStreams.load_block(loader, layer)]
        return [*within, LastRead.load(loader, last)]

    streams = stream_count(loader)
    blocks = list(map(block, checkpoint.layers))
    prediction = PredictionBlock.load(
        loader, block, True, streams, lambda n: junctions([n], f"blk.{n}.nextn.hc_head")
    )
    own = junctions(checkpoint.layers, "output_hc")
    return Decoder.load(loader, blocks, ropes.used, own, prediction=prediction, streams=streams)
