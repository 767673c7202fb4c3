"""A model's block for multi-token prediction (MTP): one more layer, which guesses the next token.

Its row for a token is made from that token's embedding, and the model's result for the one before.
So its keys depend on no later token, and are paged and shared like all others.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, cast

from attention_service.layers.basic import GroupedNorm, Linear
from attention_service.layers.loader import Loader
from attention_service.layers.residuals import Junction, Sum
from attention_service.layers.stack import Block, Mixer, Stack
from attention_service.layers.step_context import StepContext
from attention_service.ops import Experts, Norm, Ops, Past, Tensor, Weights


class _KeyStore(Mixer, Protocol):
    def store_keys(self, ops: Ops, h: Tensor, context: StepContext) -> None:
        """As much of a call as later tokens need."""


@dataclass(frozen=True, slots=True)
class PredictionBlock:
    embedding_norm: Norm
    result_norm: Norm | GroupedNorm
    projection: Linear  # of the embedding beside each stream
    stack: Stack
    hidden: int
    streams: int
    results: Weights  # the model's: the last in each recurrent state, or else one for each token
    in_states: bool

    @classmethod
    def load(
        cls,
        loader: Loader,
        load_block: Callable[[int], Block],
        in_states: bool = False,
        streams: int = 1,
        load_junctions: Callable[[int], Sequence[Junction]] = lambda _: [Sum()] * 3,
    ) -> "PredictionBlock | None":
        layer = loader.checkpoint.prediction_layer
        if layer is None:
            return None
        name = f"blk.{layer}.nextn"
        hidden = loader.hidden
        width = streams * hidden
        copies = f"{name}.embed_tokens.", f"{name}.shared_head_head."  # of the model's own
        loader.skip(each for each in loader.checkpoint.tensors if each.startswith(copies))
        has_norm_for_each = streams > 1 and loader.size(f"{name}.hnorm.weight") == width
        last_norms = filter(
            lambda each: loader.has(f"{each}.weight"), [f"{name}.shared_head_norm", "output_norm"]
        )
        last_norm = next(last_norms, None)
        return cls(
            loader.norm(f"{name}.enorm", hidden),
            loader.grouped_norm(f"{name}.hnorm", streams, hidden)
            if has_norm_for_each
            else loader.norm(f"{name}.hnorm", hidden),
            loader.linear(f"{name}.eh_proj", hidden, 2 * hidden),
            Stack(
                [load_block(layer)],
                load_junctions(layer),
                loader.norm(last_norm, hidden) if last_norm else None,
            ),
            hidden,
            streams,
            loader.ops.new_history(1, width) if in_states else loader.ops.new_entries(width, 1),
            in_states,
        )

    def follow(
        self, ops: Ops, embedded: Tensor, streams: Tensor, h: Tensor, context: StepContext
    ) -> None:
        """Stores the keys of a step of the model, whose last streams and head's input these are."""
        result = self._keep(ops, streams, h)
        x = self._input(ops, embedded, result)
        mixer = cast(_KeyStore, self.stack.blocks[0][0])
        norms = [mixer.norm] if mixer.norm else []
        _, [h] = self.stack.junctions[0](ops, [x], None, norms, context)
        mixer.store_keys(ops, h, context)

    def __call__(
        self, ops: Ops, experts: Experts, embedded: Tensor, context: StepContext
    ) -> Tensor:
        """The head's input. For a further guess, its own result stands in for the model's."""
        unread = ops.join(*[embedded] * self.streams)  # since each token is alone in its chunk
        x = self._input(ops, embedded, unread)
        stages = self.stack.stages(ops, experts, x, context, keeps_all=True)
        try:
            while True:
                next(stages)
        except StopIteration as end:
            carried, h = end.value
        self._keep(ops, carried[0], h)
        return h

    def _keep(self, ops: Ops, streams: Tensor, h: Tensor) -> Tensor:
        result = streams if self.streams > 1 else h
        if self.in_states:
            ops.remember(Past(result, self.results))
        else:
            ops.store_entries(result, self.results)
        return result

    def _input(self, ops: Ops, embedded: Tensor, result: Tensor) -> Tensor:
        if self.in_states:
            previous = ops.previous_rows(Past(result, self.results))
        else:
            previous = ops.previous_entries(self.results)
        previous = self.result_norm(ops, previous)
        embedded = self.embedding_norm(ops, embedded)
        if self.streams == 1:
            return self.projection(ops, ops.join(embedded, previous))
        each = [ops.columns(previous, n * self.hidden, self.hidden) for n in range(self.streams)]
        return ops.join(*(self.projection(ops, ops.join(embedded, stream)) for stream in each))
