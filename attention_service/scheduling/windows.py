"""The pages of layers with a window, which a sequence gives up once it no longer sees them."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from heapq import heappop, heappush

from attention_service.batch import Limits
from attention_service.scheduling.pages import Match, Page, WindowPage
from attention_service.scheduling.sequence import Sequence
from moesplit._kernels import PAGE_TOKENS


class WindowPool:
    """What is given up stays for the prefix cache. Major pages are evicted after all others."""

    def __init__(self, limits: Limits, copy: Callable[[int, int], None]) -> None:
        self.count = limits.window_pages
        self.reach = -(-(limits.window - 1) // PAGE_TOKENS)  # pages seen before a token's own
        self._copy = copy
        self._step_pages = -(-limits.step_tokens // PAGE_TOKENS)
        self._blank = list(range(self.count))  # a heap
        self._minor: OrderedDict[WindowPage, None] = OrderedDict()
        self._major: OrderedDict[WindowPage, None] = OrderedDict()

    @property
    def cached(self) -> int:
        return len(self._minor) + len(self._major)

    @property
    def used(self) -> int:
        return max(0, self.count - len(self._blank) - self.cached)

    def has_room(self, sequences: Iterable[Sequence]) -> bool:
        """For these to run together, whatever a step takes of them."""
        held = (min(len(s.token_ids) // PAGE_TOKENS, self.reach) + 2 for s in sequences)
        return sum(held) + self._step_pages <= self.count

    def seen_from(self, position: int) -> range:
        """The full pages that a token's window reaches."""
        own = position // PAGE_TOKENS
        return range(max(0, own - self.reach), own)

    def usable(self, match: Match) -> Match:
        """Cut back to the last place whose whole window is here."""
        end = run = 0
        for count, page in enumerate(match.shared, 1):
            run = run + 1 if page.window else 0
            if run >= min(count, self.reach):
                end = count
        if end == len(match.shared) and match.source and match.source.window:
            return match
        return Match(match.shared[:end], None, end * PAGE_TOKENS)

    def start(self, sequence: Sequence, source: WindowPage | None) -> None:
        """Once it has the pages of a usable match. `source` was that of the match's last part."""
        seen = self.seen_from(sequence.computed)
        sequence.window_ids = [0] * len(sequence.pages)
        sequence.windows = seen
        for index in seen:
            window = sequence.pages[index].window
            assert window
            self._hold(window)
            sequence.window_ids[index] = window.index
        self.cover(sequence, sequence.computed + 1)
        if source:  # if it was evicted just now, nothing has overwritten it yet
            self._copy(source.index, sequence.window_ids[seen.stop])

    def cover(self, sequence: Sequence, tokens: int) -> None:
        held = sequence.windows
        sequence.window_ids += [0] * (len(sequence.pages) - len(sequence.window_ids))
        for index in range(held.stop, -(-tokens // PAGE_TOKENS)):
            page = sequence.pages[index]
            page.window = WindowPage(self._take(), page)
            sequence.window_ids[index] = page.window.index
            sequence.windows = range(held.start, index + 1)

    def slide(self, sequence: Sequence, position: int) -> None:
        """It keeps only what a token at this position sees."""
        seen = self.seen_from(position)
        held = sequence.windows
        if held.start >= seen.start and held.stop <= seen.stop + 1:
            return
        kept = range(seen.start, max(seen.start, min(held.stop, seen.stop + 1)))
        for index in held:
            if index not in kept:
                self._release(sequence, index)
        sequence.windows = kept

    def stop(self, sequence: Sequence) -> None:
        """Before its pages are released. Its conversation may go on from its end."""
        sequence.forks.add(sequence.computed)
        for index in reversed(sequence.windows):
            self._release(sequence, index)
        sequence.windows = range(0)
        sequence.window_ids = []

    def is_major(self, sequence: Sequence, index: int) -> bool:
        return any(0 <= fork // PAGE_TOKENS - index <= self.reach for fork in sequence.forks)

    def move(self, sequence: Sequence, index: int, replaced: Page) -> None:
        """A twin has taken the place of one of its pages."""
        twin = sequence.pages[index]
        own = replaced.window
        if own is None:  # it came from disk, and lies before the window
            return
        replaced.window = None
        if twin.window:
            heappush(self._blank, own.index)
            self._hold(twin.window)
        else:
            own.page = twin
            twin.window = own
        sequence.window_ids[index] = twin.window.index

    def forget(self, page: Page) -> None:
        if window := page.window:
            assert not window.holders
            page.window = None
            del self._idle(window)[window]
            heappush(self._blank, window.index)

    def _idle(self, window: WindowPage) -> OrderedDict[WindowPage, None]:
        return self._major if window.is_major else self._minor

    def _hold(self, window: WindowPage) -> None:
        self._idle(window).pop(window, None)
        window.holders += 1

    def _take(self) -> int:
        if not self._blank:
            self.forget(next(iter(self._minor or self._major)).page)
        return heappop(self._blank)

    def _release(self, sequence: Sequence, index: int) -> None:
        page = sequence.pages[index]
        window = page.window
        assert window
        sequence.window_ids[index] = 0
        window.is_major |= self.is_major(sequence, index)
        window.holders -= 1
        if not window.holders:
            self._idle(window)[window] = None
            if not page.tokens:
                self.forget(page)
