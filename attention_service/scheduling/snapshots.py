"""After which tokens a sequence keeps its recurrent state, since that cannot be cut back."""

from collections.abc import Callable, Container, Iterator
from dataclasses import replace
from enum import IntEnum

from attention_service.batch import Chunk, Limits
from attention_service.scheduling.drafts import MODEL
from attention_service.scheduling.pages import Match
from attention_service.scheduling.sequence import Sequence, Step
from attention_service.scheduling.states import State, StatePool

# Each running sequence needs one state to read and one to write. The third is for snapshots.
STATES_PER_SEQUENCE = 3

_HEADER_TOKENS = 24  # control tokens this near each other are one boundary between messages
_LEAST_MESSAGE = 128
_LEAST_INTERVAL = 512


class _Reason(IntEnum):
    """The most pressing first."""

    END = 0
    FORK = 1
    DRAFT = 2
    WAYPOINT = 3


def max_running(limits: Limits) -> int:
    """How many sequences can run at once."""
    return min(limits.sequences, limits.states // STATES_PER_SEQUENCE or limits.sequences)


def message_starts(token_ids: list[int], controls: Container[int]) -> list[int]:
    """The last is where a template may later rewrite the answer. Others are thinned out."""
    starts: list[int] = []
    header_end = len(token_ids) + _HEADER_TOKENS
    for position in reversed([at for at, token in enumerate(token_ids) if token in controls]):
        if header_end - position > _HEADER_TOKENS:
            header_end = position
            starts.append(position)
        starts[-1] = position
    kept = [0]
    for position in reversed(starts):
        if position - kept[-1] >= _LEAST_MESSAGE or position == starts[0]:
            kept.append(position)
    return kept[1:]


def _intervals(start: int, end: int) -> Iterator[int]:
    """They widen, so that an edit anywhere loses at most a fifth of what comes before it."""
    while True:
        interval = max(_LEAST_INTERVAL, (1 << start.bit_length()) // 8)
        start = (start // interval + 1) * interval
        if start > end:
            return
        yield start


class Snapshots:
    """The scheduler's dealings with the states."""

    def __init__(self, pool: StatePool) -> None:
        self._pool = pool
        self.on_record: Callable[[Sequence, State], None] = lambda sequence, state: None

    def latest(self, sequence: Sequence, match: Match) -> State | None:
        return self._pool.latest(match.shared, sequence.salt, sequence.token_ids, match.tokens)

    def start(self, sequence: Sequence, state: State | None) -> None:
        self._pool.resume(state)
        sequence.state = sequence.snapshot = state

    def assign(self, step: Step) -> Step:
        """Gives each chunk its states. Only its last is sure."""
        candidates = [
            (reason, position, number)
            for number, (sequence, chunk) in enumerate(step)
            for position, reason in self._candidates(sequence, chunk).items()
        ]
        for reason, position, number in sorted(candidates):
            sequence, _ = step[number]
            if self._grants(sequence, position, reason):
                sequence.saves.append(self._pool.take(position))
        return [(sequence, _with_states(sequence, chunk)) for sequence, chunk in step]

    def settle(self, sequence: Sequence, valid: int) -> int:
        """After a step whose tokens were right up to `valid`. Returns where the sequence stands.

        Right guesses beyond its last saved state are run again with the next step.
        """
        reached = [state.position for state in sequence.saves if state.position <= valid]
        position = max(reached, default=sequence.computed)
        sequence.is_behind = position < valid
        return position

    def commit(self, sequence: Sequence, start: int) -> None:
        """Once the pages have been recorded, from `start` to where the sequence stands."""
        waypoints = {*_intervals(start, sequence.computed), *sequence.message_starts}
        for state in sorted(sequence.saves, key=lambda state: state.position):
            is_fork = state.position in sequence.forks
            if state.position <= sequence.computed and (is_fork or state.position in waypoints):
                state.is_minor = not is_fork
                self._record(sequence, state)
        if current := next((s for s in sequence.saves if s.position == sequence.computed), None):
            sequence.saves.remove(current)
            if sequence.state:
                self._pool.release(sequence.state)
            sequence.state = current
        self.discard(sequence)

    def discard(self, sequence: Sequence) -> None:
        """Gives back what a step was to write."""
        while sequence.saves:
            self._pool.release(sequence.saves.pop())

    def stop(self, sequence: Sequence) -> None:
        """Before its pages are released. It may come back, or its conversation may go on."""
        self.discard(sequence)
        sequence.is_behind = False
        if state := sequence.state:
            state.is_minor = False
            sequence.state = None
            self._record(sequence, state)
            self._pool.release(state)

    def _grants(self, sequence: Sequence, position: int, reason: _Reason) -> bool:
        if reason in (_Reason.END, _Reason.DRAFT):  # neither is kept for long
            return self._pool.available > 0
        kept = [state.position for state in [sequence.snapshot, *sequence.saves] if state]
        saved = position - max((at for at in kept if at < position), default=0)
        return self._pool.has_room(saved, reason == _Reason.WAYPOINT)

    def _record(self, sequence: Sequence, state: State) -> None:
        if state is not sequence.snapshot:
            state.previous = sequence.snapshot
            sequence.snapshot = state
            self._pool.record(state, sequence.pages, sequence.salt, sequence.token_ids)
            self.on_record(sequence, state)

    def _candidates(self, sequence: Sequence, chunk: Chunk) -> dict[int, _Reason]:
        start = chunk.start
        end = chunk.start + len(chunk.token_ids)
        if end - start == 1:
            return {end: _Reason.END}
        candidates = dict.fromkeys(
            [*_intervals(start, end), *sequence.message_starts], _Reason.WAYPOINT
        )
        # For when the first guess is wrong. The block can go on only from the latest token's state.
        length = len(sequence.token_ids)
        last = end if sequence.draft_source == MODEL else length + 1
        candidates |= dict.fromkeys(range(length, last), _Reason.DRAFT)
        candidates |= dict.fromkeys(sequence.forks, _Reason.FORK) | {end: _Reason.END}
        return {
            position: reason for position, reason in candidates.items() if start < position <= end
        }


def _with_states(sequence: Sequence, chunk: Chunk) -> Chunk:
    saves = {state.position - chunk.start - 1: state.index for state in sequence.saves}
    return replace(chunk, state=sequence.state.index if sequence.state else 0, saves=saves)
