"""Who holds each recurrent state, and the snapshots that the prefix cache keeps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from attention_service.scheduling.pages import Page
from moesplit._kernels import PAGE_TOKENS

# The last full page before a snapshot, or else the salt, and the tokens after that page.
_Place: TypeAlias = tuple[Page | str, tuple[int, ...]]

_MINOR_WEIGHT = 1 / 16
_YOUTH = 4  # added to every age, so that the newest scraps do not outweigh all else


@dataclass(eq=False, slots=True)
class State:
    index: int
    position: int  # it follows this many tokens
    holders: int = 1
    is_minor: bool = False  # only a place along the way, where no request is expected to go on
    place: _Place | None = None  # it is a snapshot once it has one
    previous: "State | None" = None  # the snapshot before it, which may have been evicted since
    used_at: int = 0


def _place(pages: Sequence[Page], salt: str, tokens: Sequence[int], position: int) -> _Place:
    full = position // PAGE_TOKENS
    return pages[full - 1] if full else salt, tuple(tokens[full * PAGE_TOKENS : position])


def _worth_of(saved_tokens: int, is_minor: bool, age: int) -> float:
    return saved_tokens * (_MINOR_WEIGHT if is_minor else 1) / (age + _YOUTH)


def _previous(state: State) -> State | None:
    while state.previous and not state.previous.place:
        state.previous = state.previous.previous
    return state.previous


class StatePool:
    """A state is written once, by the step that it was taken for, so any number can share it.

    A snapshot is worth the tokens that it saves over the one before it, divided by its age in
    requests. The least is evicted, so each conversation is thinned out before any is lost.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self._blank = list(range(count))[::-1]  # a stack, so that few are touched
        self._idle: dict[State, None] = {}
        self._snapshots: dict[Page | str, dict[tuple[int, ...], State]] = {}
        self._requests = 0

    @property
    def available(self) -> int:
        return len(self._blank) + self.cached

    @property
    def used(self) -> int:
        return max(0, self.count - self.available)  # other threads count while it changes

    @property
    def cached(self) -> int:
        return len(self._idle)

    def latest(
        self, pages: Sequence[Page], salt: str, tokens: Sequence[int], limit: int
    ) -> State | None:
        """The last snapshot within `limit` tokens, whose full pages are these."""
        for start in range(limit // PAGE_TOKENS * PAGE_TOKENS, -1, -PAGE_TOKENS):
            parent, _ = _place(pages, salt, (), start)
            found = [
                state
                for tail, state in self._snapshots.get(parent, {}).items()
                if state.position <= limit and tuple(tokens[start : state.position]) == tail
            ]
            if found:
                return max(found, key=lambda state: state.position)
        return None

    def resume(self, state: State | None) -> None:
        """A request starts from this, or from nothing. What lies before it counts as used too."""
        self._requests += 1
        if state:
            self._idle.pop(state, None)
            state.holders = state.holders + 1
            state.is_minor = False
        while state:
            state.used_at = self._requests
            state = _previous(state)

    def has_room(self, saved_tokens: int, is_minor: bool) -> bool:
        """Whether a new snapshot would be worth more than the one that it evicts."""
        worth = _worth_of(saved_tokens, is_minor, 0)
        return bool(self._blank) or any(self._worth(state) <= worth for state in self._idle)

    def take(self, position: int) -> State:
        if not self._blank:
            self._forget(min(self._idle, key=self._worth))
        return State(self._blank.pop(), position)

    def record(self, state: State, pages: Sequence[Page], salt: str, tokens: Sequence[int]) -> None:
        """Makes a snapshot of a held state, in place of any twin."""
        state.place = parent, tail = _place(pages, salt, tokens, state.position)
        state.used_at = self._requests
        if twin := self._snapshots.get(parent, {}).get(tail):
            state.is_minor = state.is_minor and twin.is_minor
            twin.previous = state
            self._forget(twin)
        self._snapshots.setdefault(parent, {})[tail] = state

    def release(self, state: State) -> None:
        state.holders -= 1
        if state.holders:
            return
        if state.place:
            self._idle[state] = None
        else:
            self._blank.append(state.index)

    def _worth(self, state: State) -> float:
        assert state.place
        page = state.place[0]
        if isinstance(page, Page) and not page.tokens:  # that has been evicted
            return 0
        previous = _previous(state)
        saved = state.position - (previous.position if previous else 0)
        return _worth_of(saved, state.is_minor, self._requests - state.used_at)

    def _forget(self, state: State) -> None:
        assert state.place
        (parent, tail) = state.place
        state.place = None
        del self._snapshots[parent][tail]
        if not self._snapshots[parent]:
            del self._snapshots[parent]
        if not state.holders:
            del self._idle[state]
            self._blank.append(state.index)
