"""A whole model: embeddings, blocks of attention and feed-forward layers, and the head."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from attention_service.layers.attention import head_size
from attention_service.layers.basic import Linear, Norm
from attention_service.layers.carried import Carried
from attention_service.layers.embeddings import Embeddings
from attention_service.layers.loader import Loader
from attention_service.layers.rope import Rope
from attention_service.ops import Experts, Ops, Tensor, Weights

# The last argument of each says that only the rows which need logits are wanted.
Mixer: TypeAlias = Callable[[Ops, Tensor, Carried, bool], Tensor]
FeedForward: TypeAlias = Callable[[Ops, Experts, Tensor, bool], Tensor]
Block: TypeAlias = tuple[Mixer, FeedForward]


@dataclass(frozen=True, slots=True)
class Decoder:
    embed: Embeddings
    ropes: list[tuple[Weights, float]]  # frequencies, and a magnitude
    blocks: Sequence[Block]
    norm: Norm
    head: Linear
    residual_scale: float
    block_scales: Sequence[float] = ()  # on the whole hidden state, after each block
    logit_cap: float = 0.0

    @classmethod
    def load(
        cls,
        loader: Loader,
        blocks: Sequence[Block],
        ropes: Sequence[Rope] = (),
        *,
        embedding_scale: float = 1.0,
        residual_scale: float = 1.0,
        logit_divisor: float = 1.0,
    ) -> "Decoder":
        checkpoint, hidden = loader.checkpoint, loader.hidden
        vocabulary = len(checkpoint.get_list("tokenizer.ggml.tokens", str))
        ropes = ropes or [Rope.read(checkpoint, head_size(checkpoint))]
        head = "output" if loader.has("output.weight") else "token_embd"
        if logit_divisor != 1 and loader.has(f"{head}.bias"):
            raise checkpoint.unknown_tensor(f"{head}.bias")
        return cls(
            Embeddings(loader.tensor("token_embd.weight", vocabulary, hidden), embedding_scale),
            [(loader.ops.load_vector(rope.frequencies), rope.magnitude) for rope in ropes],
            blocks,
            # The head is linear, so dividing its input saves a pass over the logits.
            loader.norm("output_norm", hidden, divisor=logit_divisor),
            loader.linear(head, vocabulary, hidden),
            residual_scale,
        )

    def __call__(self, ops: Ops, experts: Experts, x: Tensor) -> Tensor:
        """x: [tokens, hidden]. Returns [outputs, vocabulary]."""
        carried = Carried([ops.rope_angles(*rope) for rope in self.ropes])
        for index, (attention, feed_forward) in enumerate(self.blocks):
            # Once the last layer has stored its keys, only tokens that need logits matter.
            last = index == len(self.blocks) - 1
            attended = attention(ops, x, carried, last)
            x = ops.add(ops.select_outputs(x) if last else x, attended, self.residual_scale)
            x = ops.add(x, feed_forward(ops, experts, x, last), self.residual_scale)
            if self.block_scales:
                x = ops.scale(x, self.block_scales[index])
        logits = self.head(ops, self.norm(ops, x))
        return ops.soft_cap(logits, self.logit_cap) if self.logit_cap else logits
