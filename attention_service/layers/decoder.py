"""A whole model: embeddings, blocks of attention and feed-forward layers, and the head."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from attention_service.layers.attention import head_size
from attention_service.layers.basic import Linear
from attention_service.layers.embeddings import Embeddings
from attention_service.layers.loader import Loader
from attention_service.layers.rope import Rope
from attention_service.layers.step_context import StepContext
from attention_service.ops import Experts, Norm, Ops, Tensor, Update, Weights


class Mixer(Protocol):
    """The first half of a block. It is given the residual stream through its `norm`.

    `outputs_only` says that only the rows which need logits are wanted.
    """

    @property
    def norm(self) -> Norm: ...

    def __call__(self, ops: Ops, h: Tensor, context: StepContext, outputs_only: bool) -> Update: ...


class FeedForward(Protocol):
    """The second half, which is given the stream through each of its `norms`.

    It returns what finishes it, which waits for any experts.
    """

    @property
    def norms(self) -> Sequence[Norm]: ...

    def __call__(
        self, ops: Ops, experts: Experts, inputs: list[Tensor], outputs_only: bool
    ) -> Callable[[], Update]: ...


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
        checkpoint = loader.checkpoint
        hidden = loader.hidden
        vocabulary = len(checkpoint.get_list("tokenizer.ggml.tokens", str))
        ropes = ropes or [Rope.read(checkpoint, head_size(checkpoint))]
        table = loader.tensor("token_embd.weight", vocabulary, hidden)
        head = "output" if loader.has("output.weight") else "token_embd"
        if logit_divisor != 1 and loader.has(f"{head}.bias"):
            raise checkpoint.unknown_tensor(f"{head}.bias")
        return cls(
            Embeddings(table, checkpoint.files[table.path], embedding_scale),
            [(loader.ops.load_vector(rope.frequencies), rope.magnitude) for rope in ropes],
            blocks,
            # The head is linear, so dividing its input saves a pass over the logits.
            loader.norm("output_norm", hidden, divisor=logit_divisor),
            loader.linear(head, vocabulary, hidden),
            residual_scale,
        )

    def __call__(self, ops: Ops, experts: Experts, x: Tensor) -> Tensor:
        """x: [tokens, hidden]. Returns [outputs, vocabulary]."""
        *_, logits = self.stages(ops, experts, x)
        return logits

    def stages(self, ops: Ops, experts: Experts, x: Tensor) -> Iterator[Tensor | None]:
        """Pauses with None in each block, while its experts are at work. The logits come last."""
        context = StepContext([ops.rope_angles(*rope) for rope in self.ropes])
        # Each half of a block ends with the next one's norm, so that one op adds and normalises.
        norms = [*(mixer.norm for mixer, _ in self.blocks), self.norm]
        inputs = [norms[0](ops, x)]
        for index, (mixer, feed_forward) in enumerate(self.blocks):
            # Once the last layer has stored its keys, only tokens that need logits matter.
            last = index == len(self.blocks) - 1
            update = mixer(ops, inputs[0], context, last)
            if last:
                x = ops.select_outputs(x)
            x, inputs = ops.add_norm(x, update, feed_forward.norms, self.residual_scale, 1.0)
            del update  # so that later ops can have its memory

            finish = feed_forward(ops, experts, inputs, last)
            yield None
            update = finish()
            del finish
            block_scale = self.block_scales[index] if self.block_scales else 1.0
            x, inputs = ops.add_norm(
                x, update, [norms[index + 1]], self.residual_scale, block_scale
            )
            del update
        logits = self.head(ops, inputs[0])
        yield ops.soft_cap(logits, self.logit_cap) if self.logit_cap else logits
