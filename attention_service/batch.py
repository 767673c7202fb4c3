"""What the scheduler hands to the runner."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Protocol

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from moesplit.arrays import Floats, Ints

Q8_BLOCK = 32  # values that share a scale in a q8 cache
LOOKBACK = 7  # tokens before a chunk that a model may look at


@dataclass(frozen=True, slots=True)
class Limits:
    """The sizes of the static buffers."""

    pages: int
    step_tokens: int = 512
    sequences: int = 64  # no more than step_tokens, or than outputs
    outputs: int = 256  # rows of logits
    kv_type: str = "f16"
    context: int = 1 << 30  # tokens in one sequence, if the pages hold them
    states: int = 0  # recurrent ones, if the model has such layers
    # If layers with a window have fewer pages than the others: how many, and the widest window.
    window_pages: int = 0
    window: int = 0

    @property
    def stored_states(self) -> int:
        """One more than the scheduler has, to join the halves of a step."""
        return self.states and self.states + 1

    def pages_for(self, window: int) -> int:
        """In the cache of a layer with this window, or with 0."""
        return self.window_pages if window and self.window_pages else self.pages


class Blocks(Protocol):
    """Numbered pages or recurrent states, each with its part of every layer."""

    @property
    def nbytes(self) -> int:
        """Of one."""

    def copy(self, source: int, target: int) -> None:
        """Between steps."""

    def read(self, index: int) -> memoryview:
        """A copy. Any thread may call this and `write`, also while a step runs on other blocks."""

    def write(self, index: int, data: memoryview) -> None: ...


@dataclass(frozen=True, slots=True)
class SequenceMemory:
    """What a backend keeps of the tokens so far."""

    layout: str  # backends with the same one can read each other's blocks
    pages: Blocks
    windows: Blocks
    states: Blocks


class PlacedImage(Protocol):
    """An image within a sequence."""

    @property
    def positions(self) -> range: ...

    @property
    def columns(self) -> int:
        """Of its tokens, which run row by row."""

    @property
    def is_two_way(self) -> bool:
        """In layers with a window, its tokens also see its later ones."""

    @property
    def embeddings(self) -> Floats:
        """A row for each token. It is there whenever a chunk has any of those."""


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive tokens of one sequence."""

    token_ids: Sequence[int]
    start: int  # the first one's position
    pages: Sequence[int]  # of the whole sequence, these tokens included
    outputs: int  # how many of the last tokens need logits
    # With recurrent layers: the state that it goes on from, unless it starts at 0, and by the index
    # of a token, the state that keeps what follows it. The last token must have one.
    state: int = 0
    saves: Mapping[int, int] = field(default_factory=dict)
    window_pages: Sequence[int] = ()  # like `pages`, with 0 for those that it no longer sees
    preceding: Sequence[int] = ()  # the last tokens before it, up to LOOKBACK
    images: Sequence[PlacedImage] = ()  # of the whole sequence, in order


@dataclass(frozen=True, slots=True)
class StepBatch:
    """One step's tokens, packed sequence after sequence."""

    token_ids: Ints  # [tokens]
    positions: Ints  # [tokens]
    seq_starts: Ints  # [seqs + 1], offsets into token_ids
    page_table: Ints  # [seqs, max_pages], padded with page 0
    output_rows: Ints  # the tokens that need logits
    state_reads: Ints  # [tokens], -1 except where a sequence starts
    state_writes: Ints  # [tokens], -1 where nothing is kept
    window_table: Ints | None = None  # like page_table
    preceding: Sequence[Sequence[int]] = ()  # for each sequence
    images: Sequence[Sequence[PlacedImage]] = ()  # likewise, or empty if none has any

    @classmethod
    def pack(cls, chunks: Sequence[Chunk]) -> "StepBatch":
        token_ids: list[int] = []
        positions: list[int] = []
        output_rows: list[int] = []
        seq_starts = [0]
        page_table = np.zeros((len(chunks), max(len(chunk.pages) for chunk in chunks)), np.int32)
        reads, writes = np.full((2, sum(len(chunk.token_ids) for chunk in chunks)), -1, np.int32)
        window_table = np.zeros_like(page_table) if chunks[0].window_pages else None
        for row, chunk in enumerate(chunks):
            reads[len(token_ids)] = chunk.state
            for index, state in chunk.saves.items():
                writes[len(token_ids) + index] = state
            token_ids += chunk.token_ids
            positions += range(chunk.start, chunk.start + len(chunk.token_ids))
            output_rows += range(len(token_ids) - chunk.outputs, len(token_ids))
            seq_starts.append(len(token_ids))
            page_table[row, : len(chunk.pages)] = chunk.pages
            if window_table is not None:
                window_table[row, : len(chunk.window_pages)] = chunk.window_pages
        return cls(
            np.array(token_ids, np.int32),
            np.array(positions, np.int32),
            np.array(seq_starts, np.int32),
            page_table,
            np.array(output_rows, np.int32),
            reads,
            writes,
            window_table,
            [chunk.preceding for chunk in chunks],
            [chunk.images for chunk in chunks] if any(chunk.images for chunk in chunks) else (),
        )

    def image_rows(self) -> Iterator[tuple[PlacedImage, slice, slice]]:
        """For each image that has tokens here: their rows in the step, and in the image."""
        for images, (first, end) in zip(self.images, pairwise(self.seq_starts), strict=False):
            shift = int(self.positions[first] - first)
            for image in images:
                at = image.positions.start - shift
                rows = slice(max(first, at), min(end, at + len(image.positions)))
                if rows.start < rows.stop:
                    yield image, rows, slice(rows.start - at, rows.stop - at)

    def horizons(self) -> Ints | None:
        """The last position that each token sees through a window. None if that is its own."""
        two_way = [rows for image, rows, _ in self.image_rows() if image.is_two_way]
        if not two_way:
            return None
        horizons = self.positions.copy()
        for rows in two_way:
            horizons[rows] = horizons[rows.stop - 1]
        return horizons

    def earlier_ids(self, count: int) -> Ints:
        """[tokens, count]: the ids before each token, the nearest first. -1 where there is none."""
        windows = []
        for preceding, (start, end) in zip(self.preceding, pairwise(self.seq_starts), strict=True):
            before = np.array([*[-1] * count, *preceding][-count:], np.int32)
            ids = np.concatenate([before, self.token_ids[start : end - 1]])
            windows.append(sliding_window_view(ids, count)[:, ::-1])
        return np.concatenate(windows)

    def halves(self, spare_state: int) -> tuple["StepBatch", "StepBatch"]:
        """The first is the larger. A sequence that is cut hands its recurrent state on."""
        tokens = len(self.token_ids)
        cut = (tokens + 1) // 2
        reads = self.state_reads.copy()
        writes = self.state_writes.copy()
        if cut not in self.seq_starts:
            writes[cut - 1] = spare_state if writes[cut - 1] < 0 else writes[cut - 1]
            reads[cut] = writes[cut - 1]
        joined = replace(self, state_reads=reads, state_writes=writes)
        return joined._part(0, cut), joined._part(cut, tokens)

    def _part(self, start: int, end: int) -> "StepBatch":
        first = int(np.searchsorted(self.seq_starts, start, "right")) - 1
        last = int(np.searchsorted(self.seq_starts, end))
        outputs = self.output_rows
        passed = self.token_ids[self.seq_starts[first] : start][-LOOKBACK:].tolist()
        return StepBatch(
            self.token_ids[start:end],
            self.positions[start:end],
            self.seq_starts[first : last + 1].clip(start, end) - start,
            self.page_table[first:last],
            outputs[(start <= outputs) & (outputs < end)] - start,
            self.state_reads[start:end],
            self.state_writes[start:end],
            None if self.window_table is None else self.window_table[first:last],
            [[*self.preceding[first], *passed], *self.preceding[first + 1 : last]],
            self.images[first:last],
        )
