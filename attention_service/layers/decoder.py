"""A whole model: embeddings, blocks of attention and feed-forward layers, and the head."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from attention_service.layers.attention import head_size
from attention_service.layers.basic import Linear
from attention_service.layers.embeddings import Inputs
from attention_service.layers.image_inputs import ImageAngles
from attention_service.layers.loader import Loader
from attention_service.layers.prediction import PredictionBlock
from attention_service.layers.residuals import Junction, Sum
from attention_service.layers.rope import Rope
from attention_service.layers.stack import Block, Stack
from attention_service.layers.step_context import StepContext
from attention_service.ops import Experts, Ops, Tensor, Weights
from moesplit.weights.projector import KINDS, QWEN


def _load_rope(loader: Loader, rope: Rope) -> tuple[Weights, float, int] | ImageAngles:
    checkpoint = loader.checkpoint
    if checkpoint.image_layers and KINDS[checkpoint.architecture] == QWEN:
        loader.host_inputs.append(angles := ImageAngles(loader, rope))
        return angles
    return loader.ops.load_vector(rope.frequencies), rope.magnitude, rope.lag


@dataclass(frozen=True, slots=True)
class Decoder:
    embed: Inputs
    ropes: list[tuple[Weights, float, int] | ImageAngles]  # or frequencies, a magnitude and a lag
    streams: int
    stack: Stack
    head: Linear
    prediction: PredictionBlock | None
    logit_cap: float = 0.0

    @classmethod
    def load(
        cls,
        loader: Loader,
        blocks: Sequence[Block],
        ropes: Sequence[Rope] | None = None,
        junctions: Sequence[Junction] = (),
        *,
        prediction: PredictionBlock | None = None,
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
        loaded_ropes = [_load_rope(loader, rope) for rope in ropes]
        return cls(
            Inputs(
                loader.table("token_embd", vocabulary, hidden, embedding_scale), loader.host_inputs
            ),
            loaded_ropes,
            streams,
            Stack(blocks, junctions or [Sum(residual_scale)] * (halves + 1), norm),
            loader.linear(head, vocabulary, hidden),
            prediction,
        )

    def __call__(self, ops: Ops, experts: Experts, x: Tensor) -> Tensor:
        """x is what `embed` gave. Returns [outputs, vocabulary]."""
        *_, logits = self.stages(ops, experts, x)
        return logits

    def stages(self, ops: Ops, experts: Experts, x: Tensor) -> Iterator[Tensor | None]:
        """Pauses with None in each block, while its experts are at work. The logits come last."""
        embedded, context = self._start(ops, x)
        x = ops.join(*[embedded] * self.streams) if self.streams > 1 else embedded
        block = self.prediction
        carried, h = yield from self.stack.stages(ops, experts, x, context, keeps_all=bool(block))
        if block:
            block.follow(ops, embedded, carried[0], h, context)
            h = ops.select_outputs(h)
        logits = self.head(ops, h)
        yield ops.soft_cap(logits, self.logit_cap) if self.logit_cap else logits

    def draft(self, ops: Ops, experts: Experts, x: Tensor) -> Tensor:
        """The prediction block's logits, for one more token of each sequence."""
        assert self.prediction
        h = self.prediction(ops, experts, *self._start(ops, x))
        return self.head(ops, ops.select_outputs(h))

    def _start(self, ops: Ops, x: Tensor) -> tuple[Tensor, StepContext]:
        embedded, inputs = self.embed.split(ops, x)
        angles = [
            inputs[rope] if isinstance(rope, ImageAngles) else ops.rope_angles(*rope)
            for rope in self.ropes
        ]
        return embedded, StepContext(angles, inputs)
