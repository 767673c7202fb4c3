"""Adds guesses to a step of decoding, from the best source for each sequence, and counts them."""

from collections import Counter
from collections.abc import Callable

from attention_service.scheduling.block_drafts import BlockDrafter
from attention_service.scheduling.costs import Costs
from attention_service.scheduling.drafts import MODEL, SOURCES, Draft, worthwhile
from attention_service.scheduling.sequence import Sequence, Step
from attention_service.scheduling.states import StatePool

NO_BLOCK = "it has no prediction block"


class Drafting:
    def __init__(self, costs: Costs, block: BlockDrafter | None) -> None:
        self.block = block
        self.drafted = Counter(dict.fromkeys(SOURCES, 0))  # tokens, by source
        self.accepted = self.drafted.copy()
        self.unused: dict[str, str] = {}  # sources, and why
        self._costs = costs

    def problem(self, source: str) -> str | None:
        """Why a source gives no drafts."""
        if source in self.unused or source != MODEL:
            return self.unused.get(source)
        return self.block.problem() if self.block else NO_BLOCK

    def step(
        self,
        decoding: list[Sequence],
        room: int,
        reach: Callable[[Sequence, int], int],
        states: StatePool,
    ) -> Step:
        """`reach` finds pages for some guesses, and says for how many."""
        if not decoding:
            return []
        drafts = [s.drafter.draft(s.token_ids) if s.drafter else Draft() for s in decoding]
        if self.block:
            drafts, wanted = self.block.choose(decoding, drafts, room)
        else:
            wanted = worthwhile(drafts, room, self._costs.of_decoding).counts
        guesses = {}
        from_block = {}
        for sequence, draft, size in zip(decoding, drafts, wanted, strict=True):
            size = size and reach(sequence, size)
            sequence.draft_source = draft.source
            guesses[sequence] = list(draft.token_ids[:size])
            if size and draft.source == MODEL:
                from_block[sequence] = size
        if self.block:
            guesses |= self.block.guess(from_block, states)
        return [
            (s, s.chunk([*s.token_ids[s.computed :], *ids], 1 + len(ids)))
            for s, ids in guesses.items()
        ]

    def score(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        self.drafted[sequence.draft_source] += drafted
        self.accepted[sequence.draft_source] += accepted
        if self.block and sequence.draft_source == MODEL:
            self.block.score(sequence, drafted, accepted)

    def observe(self, step: Step, seconds: float) -> None:
        if self.block:
            self.block.observe(step, seconds)
