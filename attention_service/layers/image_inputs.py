"""What images add to a step besides their embeddings: places in RoPE, and rows for later layers."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from attention_service.batch import PlacedImage, StepBatch
from attention_service.layers.loader import Loader
from attention_service.layers.residuals import Carried, Sum
from attention_service.layers.rope import Rope
from attention_service.layers.step_context import StepContext
from attention_service.ops import Norm, Ops, Tensor, Update
from moesplit.arrays import Floats, Ints


def coordinates(positions: Ints, images: Sequence[PlacedImage]) -> Ints:
    """[tokens, 3]: time, row and column. Text goes on from the end of an image's longer side."""
    places = positions[:, None].repeat(3, axis=1)
    saved = 0
    for image in images:
        start, tokens = image.positions.start, len(image.positions)
        offsets = positions - start
        within = (offsets >= 0) & (offsets < tokens)
        places[within] = start - saved
        places[within, 1:] += np.stack(np.divmod(offsets[within], image.columns), axis=1)
        saving = tokens - max(image.columns, tokens // image.columns)
        places[offsets >= tokens] -= saving
        saved += saving
    return places


class ImageAngles:
    """Qwen's RoPE, whose pairs take turns among the three coordinates."""

    def __init__(self, loader: Loader, rope: Rope) -> None:
        checkpoint = loader.checkpoint
        sections = checkpoint.get_list(f"{checkpoint.architecture}.rope.dimension_sections", int)
        if len(sections) < 3:
            raise checkpoint.error("needs three counts in rope.dimension_sections")
        pairs = np.arange(len(rope.frequencies))
        self._axes = np.where(pairs // 3 < np.take(sections, pairs % 3), pairs % 3, 0)
        self._rope = rope
        self.width = 2 * len(pairs)

    def __call__(self, batch: StepBatch) -> Floats:
        positions = batch.positions - self._rope.lag
        places = positions[:, None].repeat(len(self._axes), axis=1)
        for images, (first, end) in zip(batch.images, pairwise(batch.seq_starts), strict=False):
            if images:
                places[first:end] = coordinates(positions[first:end], images)[:, self._axes]
        angles = (places.astype(np.float32) * self._rope.frequencies).astype(np.float64)
        turns = np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32)
        return turns * np.float32(self._rope.magnitude)


@dataclass(frozen=True, slots=True)
class LaterRows:
    """One of the further parts of the images' embeddings. Text has zeros."""

    number: int
    width: int

    def __call__(self, batch: StepBatch) -> Floats:
        rows = np.zeros((len(batch.token_ids), self.width), np.float32)
        first = self.number * self.width
        for image, in_step, in_image in batch.image_rows():
            rows[in_step] = image.embeddings[in_image, first : first + self.width]
        return rows


@dataclass(frozen=True, slots=True)
class SumWithImages:
    rows: LaterRows

    def __call__(
        self,
        ops: Ops,
        carried: Carried,
        update: Update | None,
        norms: Sequence[Norm],
        context: StepContext,
    ) -> tuple[Carried, list[Tensor]]:
        rows = context.inputs[self.rows]
        if context.outputs_only:
            rows = ops.select_outputs(rows)
        return Sum()(ops, [ops.add(carried[0], rows, 1.0)], update, norms, context)
