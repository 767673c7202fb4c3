"""The steps that the check runs."""

from dataclasses import dataclass
from itertools import islice

import numpy as np

from attention_service.batch import Chunk, Limits, StepBatch
from moesplit._kernels import PAGE_TOKENS

_SEQUENCES = 3
# Beyond the families' windows, and the 2,048 keys that their indexers choose.
_LONGEST = 2555
_SHORT = 45
_OTHER_PAGES = 5  # of each sequence but the long one
_TOKEN_IDS = 32  # any vocabulary has so many


@dataclass(frozen=True, slots=True)
class TrialStep:
    batch: StepBatch
    bucket: int | None  # None for a step that is laid out as an eager one

    def __str__(self) -> str:
        tokens = len(self.batch.token_ids)
        return f"{tokens} token{'s' * (tokens != 1)}"


@dataclass(frozen=True, slots=True)
class _Span:
    """The last tokens of a sequence, as far as its pages and the context allow."""

    end: int
    tokens: int
    pages: int


def _ends_and_others(rng: np.random.Generator, count: int, most: int) -> list[int]:
    """Shuffled. The first is where stray writes tend to go, and the last has the largest offset."""
    if count <= most:
        return [int(index) for index in rng.permutation(count)]
    others = 1 + rng.choice(count - 2, most - 2, replace=False)
    return [count - 1, 0, *map(int, others)]


class Trials:
    """Makes steps that touch only its pages and states, and that fit any limits."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._rng = np.random.default_rng(0)
        pages = -(-min(_LONGEST, limits.context) // PAGE_TOKENS) + (_SEQUENCES - 1) * _OTHER_PAGES
        pages = min(pages, limits.window_pages or pages)
        self.pages = _ends_and_others(self._rng, limits.pages, pages)
        self.states = _ends_and_others(self._rng, limits.states, 2 * _SEQUENCES)
        self.window_pages = _ends_and_others(self._rng, limits.window_pages, pages)

    def batch(self, tokens: int, outputs: int) -> StepBatch:
        """A short sequence decodes, a long one goes on and a new one starts, where all fit."""
        limits = self._limits
        tokens = min(tokens, limits.step_tokens)
        with_states = len(self.states) // 2 or _SEQUENCES
        sequences = min(_SEQUENCES, tokens, limits.sequences, limits.pages, with_states)
        short = int(sequences > 1)
        new = (tokens - short) // 2 if sequences > 2 else 0
        other = min(_OTHER_PAGES, len(self.pages) // sequences)
        spans = [
            _Span(_SHORT, short, other),
            _Span(_LONGEST, tokens - short - new, len(self.pages) - (sequences - 1) * other),
            _Span(new, new, other),
        ]

        free_pages = iter(self.pages)
        free_windows = iter(self.window_pages)
        free_states = iter(self.states)
        outputs = min(outputs, limits.outputs)
        chunks = []
        for span in spans:
            if not span.tokens:
                continue
            end = min(span.end, limits.context, span.pages * PAGE_TOKENS)
            count = min(span.tokens, end)
            chunk = Chunk(
                token_ids=self._rng.integers(_TOKEN_IDS, size=count).tolist(),
                start=end - count,
                pages=list(islice(free_pages, -(-end // PAGE_TOKENS))),
                outputs=min(outputs, count),
                state=next(free_states, 0),
                saves={count - 1: next(free_states, -1)},
                window_pages=list(islice(free_windows, -(-end // PAGE_TOKENS))),
            )
            chunks.append(chunk)
            outputs -= chunk.outputs
        return StepBatch.pack(chunks)
