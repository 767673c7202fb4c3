"""Which pages and states go to disk, under which names, and which of them a sequence gets back.

A full page is named by a hash of the model, the salt and all tokens up to its end. Its window page
adds "-window". A snapshot is named after the last full page before it and the tokens since, and its
entry ends with the page of those.
"""

import hashlib
from collections.abc import Callable, Iterator

from attention_service.batch import SequenceMemory
from attention_service.scheduling.disk_threads import DiskThreads, Entry, Restore
from attention_service.scheduling.sequence import Sequence
from attention_service.scheduling.states import State
from attention_service.scheduling.windows import WindowPool
from moesplit._kernels import PAGE_TOKENS

_RESTORE_S = 0.003  # that even the smallest takes
_HOPE = 1.1  # by which the disk is taken to be faster after each refusal, so that it is tried again


def _hash(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:40]


def _extended(name: str, tokens: list[int]) -> str:
    return _hash(name.encode(), str(tokens).encode())


class DiskPrefixes:
    """For the engine's thread, which never waits for the disk here.

    A page is written as soon as it is full, so an eviction or a crash finds it there already.
    """

    def __init__(
        self,
        threads: DiskThreads,
        memory: SequenceMemory,
        windows: WindowPool | None,
        weights: Callable[[], bytes],
    ) -> None:
        """`weights` tells apart all that could give other keys for the same tokens."""
        self.threads = threads
        self._cache = threads.cache
        self._memory = memory
        self._windows = windows
        self._weights = weights
        self._names: dict[Sequence, list[str]] = {}  # of its root, and then of its full pages
        # Beyond these, a sequence's end would evict its start, without which it is useless.
        self._most_pages = self._cache.limit_bytes * 3 // 4 // (memory.pages.nbytes + 4096)

    def save_pages(self, sequence: Sequence, indices: range) -> None:
        """They have just been filled."""
        if not indices:
            return
        windows = self._windows
        major = [index for index in indices if windows and windows.is_major(sequence, index)]
        if indices.start < self._most_pages:
            pages = self._pages(sequence, range(indices.start, min(indices.stop, self._most_pages)))
            self.threads.save([*self._window_pages(sequence, major), *pages])

    def save_state(self, sequence: Sequence, state: State) -> None:
        if state.position // PAGE_TOKENS <= self._most_pages:
            self.threads.save([self._state(sequence, state)])

    def stop(self, sequence: Sequence) -> None:
        """Before its pages are released. Its start is then the last of it to leave the disk."""
        full = sequence.computed // PAGE_TOKENS
        if full:
            seen = self._windows.seen_from(sequence.computed) if self._windows else range(0)
            windows = self._window_pages(sequence, [*seen] if full <= self._most_pages else [])
            pages = self._pages(sequence, range(min(full, self._most_pages))[::-1])
            self.threads.save([*windows, *pages])
        self._names.pop(sequence, None)

    def worthwhile_end(
        self, sequence: Sequence, computing_s: Callable[[int, int], float]
    ) -> int | None:
        """How far the disk takes it, if that is faster. `computing_s` takes a start and a count."""
        start = sequence.computed
        full = start // PAGE_TOKENS
        while (full + 1) * PAGE_TOKENS <= sequence.first_output:
            if self._name(sequence, full + 1) not in self._cache:
                break
            full += 1
        end = next(self._ends(sequence, full), None)
        if end is None:
            return None
        memory = self._memory
        pages = end // PAGE_TOKENS - start // PAGE_TOKENS
        windows = min(pages, self._windows.reach) if self._windows else 0
        size = pages * memory.pages.nbytes + windows * memory.windows.nbytes + memory.states.nbytes
        seconds = computing_s(start, end - start)
        if _RESTORE_S + size / self.threads.bytes_per_s < seconds:
            return end
        if seconds > _RESTORE_S:
            self.threads.bytes_per_s *= _HOPE
        return None

    def restore(self, sequence: Sequence, end: int, state: State | None) -> Restore:
        """Into pages that only it holds. The rarer entries come first, so that a miss is cheap."""
        indices = range(sequence.computed // PAGE_TOKENS, end // PAGE_TOKENS)
        seen = self._windows.seen_from(end) if self._windows else range(0)
        entries = [
            *([self._state(sequence, state)] if state else []),
            *self._window_pages(sequence, [index for index in seen if index in indices]),
            *self._pages(sequence, indices),
        ]
        restore = Restore(entries, end, state)
        self.threads.restore(restore)
        return restore

    def _ends(self, sequence: Sequence, full: int) -> Iterator[int]:
        """Where it could go on from, with so many full pages on disk. The furthest comes first."""
        start = sequence.computed
        if self._memory.states.nbytes:
            last = min(sequence.first_output, (full + 1) * PAGE_TOKENS - 1)
            ends = range(last, start, -1)
            return (end for end in ends if self._state_name(sequence, end) in self._cache)
        ends = range(full * PAGE_TOKENS, start, -PAGE_TOKENS)
        return (end for end in ends if self._has_window(sequence, end))

    def _has_window(self, sequence: Sequence, end: int) -> bool:
        seen = self._windows.seen_from(end) if self._windows else range(0)
        first_missing = sequence.computed // PAGE_TOKENS
        return all(
            self._window_name(sequence, index) in self._cache
            for index in seen
            if index >= first_missing
        )

    def _name(self, sequence: Sequence, full: int) -> str:
        """Of the last of so many full pages."""
        if sequence not in self._names:
            memory = self._memory
            sizes = [each.nbytes for each in (memory.pages, memory.windows, memory.states)]
            layout = f"{memory.layout} {sizes}"
            model = _hash(self._weights(), layout.encode())
            self._names[sequence] = [_hash(model.encode(), sequence.salt.encode())]
        names = self._names[sequence]
        while len(names) <= full:
            end = len(names) * PAGE_TOKENS
            names.append(_extended(names[-1], sequence.token_ids[end - PAGE_TOKENS : end]))
        return names[full]

    def _window_name(self, sequence: Sequence, index: int) -> str:
        return f"{self._name(sequence, index + 1)}-window"

    def _state_name(self, sequence: Sequence, position: int) -> str:
        full = position // PAGE_TOKENS
        tail = sequence.token_ids[full * PAGE_TOKENS : position]
        return f"{_extended(self._name(sequence, full), tail)}-state"

    def _pages(self, sequence: Sequence, indices: range) -> list[Entry]:
        def entry(index: int) -> Entry:
            page = sequence.pages[index]
            parts = [(self._memory.pages, page.index)]
            return Entry(self._name(sequence, index + 1), parts, lambda: bool(page.tokens))

        return [entry(index) for index in indices]

    def _window_pages(self, sequence: Sequence, indices: list[int]) -> list[Entry]:
        def entry(index: int) -> Entry:
            page = sequence.pages[index]
            window = page.window
            assert window
            parts = [(self._memory.windows, window.index)]
            return Entry(self._window_name(sequence, index), parts, lambda: page.window is window)

        return [entry(index) for index in indices if sequence.pages[index].window]

    def _state(self, sequence: Sequence, state: State) -> Entry:
        name = self._state_name(sequence, state.position)
        parts = [(self._memory.states, state.index)]
        full, rest = divmod(state.position, PAGE_TOKENS)
        if not rest:
            return Entry(name, parts, lambda: bool(state.place))
        page = sequence.pages[full]  # which may grow, but not change
        parts.append((self._memory.pages, page.index))
        return Entry(name, parts, lambda: bool(state.place and page.tokens))
