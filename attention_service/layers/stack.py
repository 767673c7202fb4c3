"""Blocks of attention and feed-forward layers, and the way through them."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from attention_service.layers.residuals import Carried, Junction
from attention_service.layers.step_context import StepContext
from attention_service.ops import Experts, Norm, Ops, Tensor, Update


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
        self, ops: Ops, experts: Experts, x: Tensor, context: StepContext, keeps_all: bool
    ) -> Generator[None, None, tuple[Carried, Tensor]]:
        """Pauses while experts are at work. Returns the streams, and what the head reads.

        Those have a row for each output or, with `keeps_all`, for each token.
        """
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
                context.outputs_only = mixer is last_mixer and not keeps_all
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
