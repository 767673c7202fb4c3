"""Runs of tokens that an answer must not complete."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence


class BadWords:
    def __init__(self, words: Iterable[str], encode: Callable[[str], list[int]]) -> None:
        self._last_tokens: dict[tuple[int, ...], set[int]] = defaultdict(set)  # by those before
        for word in filter(None, (word.lstrip(" ") or word for word in words)):
            for text in word, f" {word}":
                *before, last = encode(text)
                self._last_tokens[tuple(before)].add(last)
        self._lengths = {len(before) for before in self._last_tokens}

    def forbidden_after(self, answer: Sequence[int]) -> Iterator[int]:
        for length in self._lengths:
            if length <= len(answer):
                yield from self._last_tokens.get(tuple(answer[len(answer) - length :]), ())
