"""Drafts from the model's own prediction block, where those beat the ones from n-grams."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate
from operator import mul
from weakref import WeakKeyDictionary

from attention_service.batch import Chunk, StepBatch
from attention_service.scheduling.acceptance import Acceptance, MeasuredCosts
from attention_service.scheduling.costs import Costs
from attention_service.scheduling.drafts import MODEL, Draft, worthwhile
from attention_service.scheduling.sequence import Sequence, Step
from attention_service.scheduling.states import StatePool
from moesplit.arrays import Floats
from moesplit.errors import MoesplitError

log = logging.getLogger(__name__)

_LONGEST = 4  # guesses. The block was trained for one, and goes on from its own result
_USUAL_RATES = [0.8, 0.7]


class BlockDrafter:
    def __init__(
        self,
        run: Callable[[StepBatch], Floats],
        problem: Callable[[], str | None],
        costs: Costs,
        most_tokens: int,
        is_forced: bool = False,
    ) -> None:
        """`problem` says why the block cannot `run`. If forced, it drafts even at a loss."""
        self.problem = problem
        self._run = run
        self._costs = MeasuredCosts(costs)
        self._longest = min(most_tokens, _LONGEST)
        self._is_forced = is_forced
        self._overall = Acceptance(prior_weight=10, memory=0.998)
        self._own: WeakKeyDictionary[Sequence, Acceptance] = WeakKeyDictionary()
        self._pass_s: float | None = None  # for the running step

    def choose(
        self, decoding: list[Sequence], others: list[Draft], room: int
    ) -> tuple[list[Draft], list[int]]:
        """For each sequence, its other draft or one that `guess` is to make, and how much of it."""
        cost_of = self._costs.of_decoding
        best = others, worthwhile(others, room, cost_of)
        if self.problem() or (self._costs.needs_contrast and not self._is_forced):
            return others, best[1].counts
        self._overall.fade()
        priors = self._overall.rates(_USUAL_RATES)
        offers = [self._chances(sequence, priors) for sequence in decoding]
        for length in range(1, self._longest + 1):
            drafts = [
                Draft((), own[:length], MODEL) if sum(own[:length]) > sum(other.chances) else other
                for own, other in zip(offers, others, strict=True)
            ]
            sizes = worthwhile(drafts, room, cost_of, length * self._costs.of_pass, least_gain=1)
            if sizes.gain > best[1].gain:
                best = drafts, sizes
        drafts, sizes = best
        if self._is_forced and not any(sizes.counts) and len(decoding) <= room:
            return [Draft((), own, MODEL) for own in offers], [len(own[:1]) for own in offers]
        return drafts, sizes.counts

    def guess(self, sizes: dict[Sequence, int], states: StatePool) -> dict[Sequence, list[int]]:
        """Each must have pages for so many more tokens. A failure cuts the drafts short."""
        guesses: dict[Sequence, list[int]] = {sequence: [] for sequence in sizes}
        # A pass leaves the sequence's own state alone, and each reads what the last one wrote.
        needed = 2 * len(sizes) if states.count else 0
        if not sizes or needed > states.available:
            return guesses
        spare = [states.take(0) for _ in range(needed)]
        pairs = {
            s: [state.index for state in spare[2 * n : 2 * n + 2]] for n, s in enumerate(sizes)
        }
        passes = max(sizes.values())
        started_at = time.monotonic()
        try:
            for depth in range(passes):
                active = [sequence for sequence, size in sizes.items() if size > depth]
                chunks = [_next_chunk(s, guesses[s], pairs[s]) for s in active]
                best = self._run(StepBatch.pack(chunks)).argmax(axis=1).tolist()
                for sequence, token in zip(active, best, strict=True):
                    guesses[sequence].append(token)
            self._pass_s = (time.monotonic() - started_at) / passes
        except MoesplitError as error:  # the step meets it too, unless only the block has it
            log.debug("a draft failed: %s", error)
        for state in spare:
            states.release(state)
        return guesses

    def score(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        self._overall.observe(drafted, accepted)
        self._own[sequence].observe(drafted, accepted)

    def observe(self, step: Step, seconds: float) -> None:
        pass_s, self._pass_s = self._pass_s, None
        tokens = sum(len(chunk.token_ids) for _, chunk in step)
        if seconds > 0 and tokens <= sum(chunk.outputs for _, chunk in step):
            self._costs.observe(len(step), tokens, seconds, pass_s)

    def _chances(self, sequence: Sequence, priors: list[float]) -> list[float]:
        if sequence not in self._own:
            self._own[sequence] = Acceptance(prior_weight=24, memory=0.97)
        acceptance = self._own[sequence]
        acceptance.fade()
        if sequence.pending > 1 or not sequence.computed or sequence.wants_from is not None:
            return []
        first, later = acceptance.rates(priors)
        return list(accumulate([first, *[later] * (self._longest - 1)], mul))


def _next_chunk(sequence: Sequence, guesses: list[int], spare_states: list[int]) -> Chunk:
    *passed, token = [sequence.token_ids[-1], *guesses]
    chunk = sequence.chunk([token], 1, passed)
    if not sequence.state:
        return chunk
    read = spare_states[len(guesses) % 2 - 1] if guesses else sequence.state.index
    return replace(chunk, state=read, saves={0: spare_states[len(guesses) % 2]})
