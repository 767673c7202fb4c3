"""Continuous batching: decides which tokens go into each step, and which pages they use."""

import heapq
from collections import deque
from dataclasses import dataclass, field

from attention_service.batch import Chunk, Limits
from moesplit._kernels import PAGE_TOKENS


@dataclass(eq=False, slots=True)
class Sequence:
    token_ids: list[int]  # the prompt, then what has been generated
    computed: int = 0  # how many of them are in the cache
    pages: list[int] = field(default_factory=list)


class Scheduler:
    """Serves in order of arrival. No sequence may outgrow the whole cache.

    When pages run out, the newest sequence gives up its own and is computed again later, so the
    oldest always advances.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._free = list(range(limits.pages))  # a heap: low pages first, so that few are touched
        self._running: list[Sequence] = []
        self._waiting: deque[Sequence] = deque()

    @property
    def free_pages(self) -> int:
        return len(self._free)

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.pages:
            self._running.remove(sequence)
            self._release(sequence)
        else:
            self._waiting.remove(sequence)

    def next_step(self) -> list[tuple[Sequence, Chunk]]:
        """Counts the chunks as computed. The caller appends a token for each output."""
        self._grow_running()
        while (
            self._waiting
            and len(self._running) < self._limits.sequences
            and self._cover(self._waiting[0])
        ):
            self._running.append(self._waiting.popleft())

        step = []
        # Decoding sequences go first, so that a long prompt never stops them.
        decoding = [s for s in self._running if len(s.token_ids) - s.computed == 1]
        prefilling = [s for s in self._running if len(s.token_ids) - s.computed > 1]
        room = self._limits.step_tokens
        for sequence in decoding + prefilling:
            if not room:
                break
            start = sequence.computed
            ids = sequence.token_ids[start : start + room]
            sequence.computed += len(ids)
            room -= len(ids)
            outputs = int(sequence.computed == len(sequence.token_ids))
            step.append((sequence, Chunk(ids, start, sequence.pages, outputs)))
        return step

    def undo(self, step: list[tuple[Sequence, Chunk]]) -> None:
        """For a step that was not completed. Running it again writes the same keys."""
        for sequence, chunk in step:
            sequence.computed = chunk.start

    def _grow_running(self) -> None:
        index = 0
        while index < len(self._running):
            if self._cover(self._running[index]):
                index += 1
            else:
                newest = self._running.pop()
                self._release(newest)
                self._waiting.appendleft(newest)

    def _cover(self, sequence: Sequence) -> bool:
        """Gives a sequence pages for all of its tokens, if there are enough."""
        missing = -(-len(sequence.token_ids) // PAGE_TOKENS) - len(sequence.pages)
        if missing > len(self._free):
            return False
        for _ in range(missing):
            sequence.pages.append(heapq.heappop(self._free))
        return True

    def _release(self, sequence: Sequence) -> None:
        for page in sequence.pages:
            heapq.heappush(self._free, page)
        sequence.pages, sequence.computed = [], 0
