"""Who holds each KV page, and the prefix cache: a tree of pages, ordered by their tokens."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from heapq import heappop, heappush
from operator import attrgetter

from moesplit._kernels import PAGE_TOKENS

_TOKENS = attrgetter("tokens")


@dataclass(eq=False, slots=True)
class Page:
    index: int
    holders: int = 1
    tokens: tuple[int, ...] = ()  # whose keys it holds. It is in the tree once it has some
    parent: "Page | str" = ""  # the page before it, or else the salt of its tree
    children: list["Page"] = field(default_factory=list)  # sorted by their tokens
    window: "WindowPage | None" = None


@dataclass(eq=False, slots=True)
class WindowPage:
    """A page's part in the layers that have a window, which it may lose before the rest."""

    index: int
    page: Page
    holders: int = 1
    is_major: bool = False  # a request is expected to go on from where it is seen


@dataclass(frozen=True, slots=True)
class Match:
    """The longest cached prefix of some tokens."""

    shared: list[Page]  # full pages
    source: Page | None  # starts with the rest of the prefix
    tokens: int


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))


class PagePool:
    """Only full pages are shared, and they are never written. Part of a page is copied instead.

    Whoever holds a page holds those before it, and gives them back last page first. So the page
    that has been idle longest is always a leaf, and a conversation is evicted from its end.
    """

    def __init__(self, count: int, copy: Callable[[int, int], None]) -> None:
        self.count = count
        self._copy = copy
        self._touched = 0  # no page from here on has been used yet
        self._blank: list[int] = []  # a heap: low pages first, so that few are touched
        self._idle: OrderedDict[Page, None] = OrderedDict()
        self._roots: dict[str, list[Page]] = {}
        self.on_forget: Callable[[Page], None] = lambda page: None  # when its index is given up

    @property
    def available(self) -> int:
        return self.count - self._touched + len(self._blank) + len(self._idle)

    @property
    def used(self) -> int:
        return max(0, self.count - self.available)  # other threads count while it changes

    @property
    def cached(self) -> int:
        """Pages that only the prefix cache keeps."""
        return len(self._idle)

    def match(self, salt: str, tokens: Sequence[int], limit: int) -> Match:
        shared: list[Page] = []
        while True:
            start = len(shared) * PAGE_TOKENS
            wanted = tuple(tokens[start : min(start + PAGE_TOKENS, limit)])
            page, length = self._nearest(shared[-1] if shared else salt, wanted)
            if page is None or length < PAGE_TOKENS:
                return Match(shared, page, start + length)
            shared.append(page)

    def claim(self, match: Match, total: int) -> list[Page] | None:
        """The match and one page to go on in, or None if that would leave too few for `total`."""
        if total - sum(page.holders > 0 for page in match.shared) > self.available:
            return None
        for page in match.shared:
            self._hold(page)
        own = self.take()
        if match.source:  # if it was evicted just now, nothing has overwritten it yet
            self._copy(match.source.index, own.index)
        return [*match.shared, own]

    def take(self) -> Page:
        if self._blank:
            return Page(heappop(self._blank))
        if self._touched < self.count:
            self._touched += 1
            return Page(self._touched - 1)
        evicted, _ = self._idle.popitem(last=False)
        self._unlink(evicted)
        self.on_forget(evicted)
        return Page(evicted.index)

    def record(self, page: Page, parent: Page | str, tokens: tuple[int, ...]) -> Page:
        """Notes what a page now holds. Returns it, or a full twin that takes its place."""
        self._unlink(page)
        twin, length = self._nearest(parent, tokens)
        if twin and length == PAGE_TOKENS:
            heappush(self._blank, page.index)
            self._hold(twin)
            return twin
        page.parent = parent
        page.tokens = tokens
        siblings = (
            self._roots.setdefault(parent, []) if isinstance(parent, str) else parent.children
        )
        insort(siblings, page, key=_TOKENS)
        return page

    def release(self, pages: Sequence[Page]) -> None:
        """`pages` run to the end of a sequence."""
        for page in reversed(pages):
            page.holders -= 1
            if page.holders:
                continue
            if page.tokens and not self._is_redundant(page):
                self._idle[page] = None
            else:
                self._unlink(page)
                self.on_forget(page)
                heappush(self._blank, page.index)

    def _hold(self, page: Page) -> None:
        page.holders += 1
        self._idle.pop(page, None)

    def _children(self, parent: Page | str) -> list[Page]:
        return self._roots.get(parent, []) if isinstance(parent, str) else parent.children

    def _nearest(self, parent: Page | str, tokens: tuple[int, ...]) -> tuple[Page | None, int]:
        """The child that shares most of these tokens, which is a neighbour in sorted order."""
        children = self._children(parent)
        at = bisect_left(children, tokens, key=_TOKENS)
        best = None
        most = 0
        for page in reversed(children[max(0, at - 1) : at + 1]):
            if tokens and page.tokens == tokens:
                return page, len(tokens)
            length = common_length(page.tokens, tokens)
            if length > most:
                best = page
                most = length
        return best, most

    def _is_redundant(self, page: Page) -> bool:
        """Whether a sibling has all its tokens. Repeated requests would else fill the cache."""
        siblings = self._children(page.parent)
        at = bisect_left(siblings, page.tokens, key=_TOKENS)
        return any(
            other is not page and other.tokens[: len(page.tokens)] == page.tokens
            for other in siblings[at : at + 2]
        )

    def _unlink(self, page: Page) -> None:
        if not page.tokens:
            return
        assert not page.children
        siblings = self._children(page.parent)
        del siblings[siblings.index(page, bisect_left(siblings, page.tokens, key=_TOKENS))]
        if not siblings and isinstance(page.parent, str):
            del self._roots[page.parent]
        page.tokens = ()
