"""What the scheduler hands to the runner."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from moesplit.arrays import Ints

Q8_BLOCK = 32  # values that share a scale in a q8 cache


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

    @classmethod
    def pack(cls, chunks: Sequence[Chunk]) -> "StepBatch":
        token_ids: list[int] = []
        positions: list[int] = []
        output_rows: list[int] = []
        seq_starts = [0]
        page_table = np.zeros((len(chunks), max(len(chunk.pages) for chunk in chunks)), np.int32)
        reads, writes = np.full((2, sum(len(chunk.token_ids) for chunk in chunks)), -1, np.int32)
        for row, chunk in enumerate(chunks):
            reads[len(token_ids)] = chunk.state
            for index, state in chunk.saves.items():
                writes[len(token_ids) + index] = state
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
            reads,
            writes,
        )
