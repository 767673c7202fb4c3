"""Who holds each recurrent state, and the snapshots that the prefix cache keeps."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from attention_service.scheduling.pages import Page
from moesplit._kernels import PAGE_TOKENS

# The last full page before a snapshot, or else the salt, and the tokens after that page.
_Place: TypeAlias = tuple[Page | str, tuple[int, ...]]


@dataclass(eq=False, slots=True)
class State:
    index: int
    position: int  # it follows this many tokens
    holders: int = 1
    is_minor: bool = False  # only a place along the way, where no request is expected to go on
    place: _Place | None = None  # it is a snapshot once it has one


def _place(pages: Sequence[Page], salt: str, tokens: Sequence[int], position: int) -> _Place:
    full = position // PAGE_TOKENS
    return pages[full - 1] if full else salt, tuple(tokens[full * PAGE_TOKENS : position])


class StatePool:
    """A state is written once, by the step that it was taken for, so any number can share it.

    The snapshot that has been idle longest is evicted. Minor ones go first while they fill more
    than their share, so that one long prompt cannot push out every conversation.
    """

    def __init__(self, count: int) -> None:
        self.count, self.minor_share = count, max(1, count // 4)
        self._blank = list(range(count))[::-1]  # a stack, so that few are touched
        self._minor: OrderedDict[State, None] = OrderedDict()  # both are idle
        self._major: OrderedDict[State, None] = OrderedDict()
        self._snapshots: dict[Page | str, dict[tuple[int, ...], State]] = {}

    @property
    def available(self) -> int:
        return len(self._blank) + self.cached

    @property
    def cached(self) -> int:
        return len(self._minor) + len(self._major)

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

    def hold(self, state: State) -> None:
        self._idle(state).pop(state, None)
        state.holders, state.is_minor = state.holders + 1, False

    def take(self, position: int) -> State:
        if not self._blank:
            crowded = len(self._minor) > self.minor_share or not self._major
            evicted, _ = (self._minor if crowded else self._major).popitem(last=False)
            self._forget(evicted)
        return State(self._blank.pop(), position)

    def record(self, state: State, pages: Sequence[Page], salt: str, tokens: Sequence[int]) -> None:
        """Makes a snapshot of a held state, in place of any twin."""
        if state.place:
            return
        state.place = parent, tail = _place(pages, salt, tokens, state.position)
        if twin := self._snapshots.get(parent, {}).get(tail):
            state.is_minor &= twin.is_minor
            self._idle(twin).pop(twin, None)
            self._forget(twin)
        self._snapshots.setdefault(parent, {})[tail] = state

    def release(self, state: State) -> None:
        state.holders -= 1
        if state.holders:
            return
        if state.place:
            self._idle(state)[state] = None
        else:
            self._blank.append(state.index)

    def _idle(self, state: State) -> OrderedDict[State, None]:
        return self._minor if state.is_minor else self._major

    def _forget(self, state: State) -> None:
        assert state.place
        (parent, tail), state.place = state.place, None
        del self._snapshots[parent][tail]
        if not self._snapshots[parent]:
            del self._snapshots[parent]
        if not state.holders:
            self._blank.append(state.index)
