"""What the scheduler hands to the runner."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from moesplit.arrays import Ints


@dataclass(frozen=True, slots=True)
class Limits:
    """The sizes of the static buffers."""

    pages: int
    step_tokens: int = 512
    sequences: int = 64  # no more than step_tokens, or than outputs
    outputs: int = 256  # rows of logits
    kv_type: str = "f16"
    context: int = 1 << 30  # tokens in one sequence, if the pages hold them


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive tokens of one sequence."""

    token_ids: Sequence[int]
    start: int  # the first one's position
    pages: Sequence[int]  # of the whole sequence, these tokens included
    outputs: int  # how many of the last tokens need logits


@dataclass(frozen=True, slots=True)
class StepBatch:
    """One step's tokens, packed sequence after sequence."""

    token_ids: Ints  # [tokens]
    positions: Ints  # [tokens]
    seq_starts: Ints  # [seqs + 1], offsets into token_ids
    page_table: Ints  # [seqs, max_pages], padded with page 0
    output_rows: Ints  # the tokens that need logits

    @classmethod
    def pack(cls, chunks: Sequence[Chunk]) -> "StepBatch":
        token_ids: list[int] = []
        positions: list[int] = []
        output_rows: list[int] = []
        seq_starts = [0]
        page_table = np.zeros((len(chunks), max(len(chunk.pages) for chunk in chunks)), np.int32)
        for row, chunk in enumerate(chunks):
            token_ids += chunk.token_ids
            positions += range(chunk.start, chunk.start + len(chunk.token_ids))
            output_rows += range(len(token_ids) - chunk.outputs, len(token_ids))
            seq_starts.append(len(token_ids))
            page_table[row, : len(chunk.pages)] = chunk.pages
        return cls(
            np.array(token_ids, np.int32),
            np.array(positions, np.int32),
            np.array(seq_starts, np.int32),
            page_table,
            np.array(output_rows, np.int32),
        )
