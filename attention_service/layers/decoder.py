"""A whole model: embeddings, blocks of attention and feed-forward layers, and the head."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from attention_service.layers.attention import head_size
from attention_service.layers.basic import Linear
from attention_service.layers.embeddings import Inputs
from attention_service.layers.loader import Loader
from attention_service.layers.residuals import Carried, Junction, Sum
from attention_service.layers.rope import Rope
from attention_service.layers.step_context import StepContext
from attention_service.ops import Experts, Norm, Ops, Tensor, Update, Weights


class Mixer(Protocol):
    """The first half of a block. It is given the residual stream through its `norm`.

    It takes every token's row, even if the context wants only the outputs of its result.
    """

    @property
    def norm(self) -> Norm | None: ...

    def __call__(self, ops: Ops, h: Tensor, context: StepContext) -> Update: ...


class FeedForward(Protocol):
    """The second half, which is given the stream through each of its `norms`.

    It returns what finishes it, which waits for any experts.
    """

    @property
    def norms(self) -> Sequence[Norm]: ...

    def __call__(
        self, ops: Ops, experts: Experts, inputs: list[Tensor], context: StepContext
    ) -> Callable[[], Update]: ...


Block: TypeAlias = tuple[Mixer | None, FeedForward | None]


@dataclass(frozen=True, slots=True)
class Stack:
    blocks: Sequence[Block]
    junctions: Sequence[Junction]  # one before each half of a block, and one at the end
    norm: Norm | None  # at the end

    def stages(
        self, ops: Ops, experts: Experts, x: Tensor, context: StepContext
    ) -> Generator[None, None, tuple[Carried, Tensor]]:
        """Pauses while experts are at work. Returns the streams, and what the head reads."""
        junctions = iter(self.junctions)
        last_mixer = [mixer for mixer, _ in self.blocks if mixer][-1]
        carried = [x]
        update: Update | None = None
        del x  # so that later ops can have its memory, as with each update
        for mixer, feed_forward in self.blocks:
            if mixer:
                norms = [mixer.norm] if mixer.norm else []
                carried, inputs = next(junctions)(ops, carried, update, norms, context)
                update = None
                # Once the last one has stored its keys, only tokens that need logits matter.
                context.outputs_only = mixer is last_mixer
                update = mixer(ops, inputs[0], context)
                if context.outputs_only:
                    carried = [ops.select_outputs(each) for each in carried]
            if feed_forward:
                carried, inputs = next(junctions)(ops, carried, update, feed_forward.norms, context)
                update = None
                finish = feed_forward(ops, experts, inputs, context)
                yield
                update = finish()
                del finish
        norms = [self.norm] if self.norm else []
        carried, inputs = next(junctions)(ops, carried, update, norms, context)
        return carried, inputs[0]


@dataclass(frozen=True, slots=True)
class Decoder:
    embed: Inputs
    ropes: list[tuple[Weights, float, int]]  # frequencies, a magnitude and a lag
    streams: int
    stack: Stack
    head: Linear
    logit_cap: float = 0.0

    @classmethod
    def load(
        cls,
        loader: Loader,
        blocks: Sequence[Block],
        ropes: Sequence[Rope] | None = None,
        junctions: Sequence[Junction] = (),
        *,
        streams: int = 1,
        has_norm: bool = True,
        embedding_scale: float = 1.0,
        residual_scale: float = 1.0,
        logit_divisor: float = 1.0,
    ) -> "Decoder":
        """By default it has the file's RoPE, and one residual stream."""
        checkpoint = loader.checkpoint
        hidden = loader.hidden
        vocabulary = len(checkpoint.get_list("tokenizer.ggml.tokens", str))
        if ropes is None:
            ropes = [Rope.read(checkpoint, head_size(checkpoint))]
        halves = sum(half is not None for block in blocks for half in block)
        head = "output" if loader.has("output.weight") else "token_embd"
        if logit_divisor != 1 and loader.has(f"{head}.bias"):
            raise checkpoint.unknown_tensor(f"{head}.bias")
        # The head is linear, so dividing its input saves a pass over the logits.
        norm = loader.norm("output_norm", hidden, divisor=logit_divisor) if has_norm else None
        return cls(
            Inputs(
                loader.table("token_embd", vocabulary, hidden, embedding_scale), loader.host_inputs
            ),
            [
                (loader.ops.load_vector(rope.frequencies), rope.magnitude, rope.lag)
                for rope in ropes
            ],
            streams,
            Stack(blocks, junctions or [Sum(residual_scale)] * (halves + 1), norm),
            loader.linear(head, vocabulary, hidden),
        )

    def __call__(self, ops: Ops, experts: Experts, x: Tensor) -> Tensor:
        """x is what `embed` gave. Returns [outputs, vocabulary]."""
        *_, logits = self.stages(ops, experts, x)
        return logits

    def stages(self, ops: Ops, experts: Experts, x: Tensor) -> Iterator[Tensor | None]:
        """Pauses with None in each block, while its experts are at work. The logits come last."""
        x, inputs = self.embed.split(ops, x)
        context = StepContext([ops.rope_angles(*rope) for rope in self.ropes], inputs)
        if self.streams > 1:
            x = ops.join(*[x] * self.streams)
        _, h = yield from self.stack.stages(ops, experts, x, context)
        logits = self.head(ops, h)
        yield ops.soft_cap(logits, self.logit_cap) if self.logit_cap else logits
