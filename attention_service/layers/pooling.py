"""Pools every few tokens into one entry, which an indexer scores or attention reads."""

from dataclasses import dataclass

from attention_service.layers.loader import Loader
from attention_service.layers.step_context import StepContext
from attention_service.ops import Norm, Ops, Past, Tensor, Weights
from moesplit._kernels import PAGE_TOKENS

_MOST_TOKENS = 256  # in a group


@dataclass(frozen=True, slots=True)
class Pooler:
    """An unfinished group's rows are a part of the recurrent state."""

    size: int
    ratio: int
    overlaps: bool
    histories: list[Weights]  # of the values, and of any logits
    biases: Weights | None
    entries: Weights
    norm: Norm | None = None
    rope: int | None = None  # which of the model's. It must lag to a group's first position
    adjacent_rope: bool = False

    @classmethod
    def load(
        cls,
        loader: Loader,
        size: int,
        ratio: int,
        biases: str | None = None,
        overlaps: bool = False,
    ) -> "Pooler":
        """Without a tensor of `biases` it takes no logits, and gives plain means."""
        if ratio > _MOST_TOKENS or (PAGE_TOKENS % ratio and ratio % PAGE_TOKENS):
            raise loader.checkpoint.error(
                f"pools groups of {ratio} tokens; moesplit takes the divisors of {PAGE_TOKENS}, "
                f"and its multiples up to {_MOST_TOKENS}"
            )
        ops = loader.ops
        width = size << overlaps
        rows = max(1, (ratio << overlaps) - 1)
        return cls(
            size,
            ratio,
            overlaps,
            [ops.new_history(rows, width) for _ in range(2 if biases else 1)],
            ops.load_vector(loader.tensor(biases, ratio, width).floats().ravel())
            if biases
            else None,
            ops.new_entries(size, ratio),
        )

    def __call__(self, ops: Ops, context: StepContext, *values_and_logits: Tensor) -> None:
        values, *logits = map(Past, values_and_logits, self.histories)
        for rows in (values, *logits):
            ops.remember(rows)
        x = ops.pool(values, logits[0] if logits else None, self.biases, self.ratio, self.overlaps)
        if self.norm:
            x = self.norm(ops, x)
        if self.rope is not None:
            x = ops.rope(x, context.angles[self.rope], self.size, self.adjacent_rope)
        ops.store_entries(x, self.entries)
