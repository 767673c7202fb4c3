"""A whole model: embeddings, blocks of attention and feed-forward layers, and the head."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from attention_service.layers.attention import Attention, head_size
from attention_service.layers.basic import Linear, Norm
from attention_service.layers.embeddings import Embeddings
from attention_service.layers.feed_forward import Dense, Moe
from attention_service.layers.latent_attention import LatentAttention
from attention_service.layers.loader import Loader
from attention_service.layers.rope import Rope
from attention_service.ops import Experts, Ops, Tensor, Weights

Block: TypeAlias = tuple[Attention | LatentAttention, Dense | Moe]


@dataclass(frozen=True, slots=True)
class Decoder:
    embed: Embeddings
    rope_frequencies: Weights
    rope_magnitude: float
    blocks: Sequence[Block]
    norm: Norm
    head: Linear
    residual_scale: float

    @classmethod
    def load(
        cls,
        loader: Loader,
        blocks: Sequence[Block],
        rope: Rope | None = None,
        *,
        embedding_scale: float = 1.0,
        residual_scale: float = 1.0,
        logit_divisor: float = 1.0,
    ) -> "Decoder":
        checkpoint, hidden = loader.checkpoint, loader.hidden
        vocabulary = len(checkpoint.get_list("tokenizer.ggml.tokens", str))
        rope = rope or Rope.read(checkpoint, head_size(checkpoint))
        head = "output" if loader.has("output.weight") else "token_embd"
        if logit_divisor != 1 and loader.has(f"{head}.bias"):
            raise checkpoint.unknown_tensor(f"{head}.bias")
        return cls(
            Embeddings(loader.tensor("token_embd.weight", vocabulary, hidden), embedding_scale),
            loader.ops.load_vector(rope.frequencies),
            rope.magnitude,
            blocks,
            # The head is linear, so dividing its input saves a pass over the logits.
            loader.norm("output_norm", hidden, divisor=logit_divisor),
            loader.linear(head, vocabulary, hidden),
            residual_scale,
        )

    def __call__(self, ops: Ops, experts: Experts, x: Tensor) -> Tensor:
        """x: [tokens, hidden]. Returns [outputs, vocabulary]."""
        angles = ops.rope_angles(self.rope_frequencies, self.rope_magnitude)
        for index, (attention, feed_forward) in enumerate(self.blocks):
            # Once the last layer has stored its keys, only tokens that need logits matter.
            last = index == len(self.blocks) - 1
            attended = attention(ops, x, angles, last)
            x = ops.add(ops.select_outputs(x) if last else x, attended, self.residual_scale)
            x = ops.add(x, feed_forward(ops, experts, x, last), self.residual_scale)
        return self.head(ops, self.norm(ops, x))
