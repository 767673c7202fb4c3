"""Which tool a model meant by the name that it wrote."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from functools import cached_property

from gateway.conversation import Tool

_NAMESPACE = re.compile(r"(?:(?:functions?|tools?|call|default_api)[.:/]+)+|function", re.I)
_SUFFIX = re.compile(r"(?::\d+|[.:]+|(?:commentary|analysis|json)+)$")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W_]+")
_LEAST_FOR_A_TYPO = 8  # letters. Among shorter names, one letter makes another word


def _folded(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


def _without_affixes(name: str) -> Iterator[str]:
    for stem in (name, _SUFFIX.sub("", name)):
        yield stem
        namespace = _NAMESPACE.match(stem)
        if namespace:
            yield stem[namespace.end() :]


def _is_typo(written: str, name: str) -> bool:
    """One letter is missing, extra, swapped or another vowel, and is not the first of a word."""
    right = _folded(name)
    if len(right) < _LEAST_FOR_A_TYPO or abs(len(written) - len(right)) > 1:
        return False
    at = len(os.path.commonprefix([written, right]))  # noqa: RUF071, as these are no paths
    word_starts = {len(_folded(name[: word.start()])) for word in _WORD.finditer(name)}
    wrong = written[at:]
    meant = right[at:]
    if at in word_starts or any(map(str.isdigit, wrong[:1] + meant[:1])):
        return False
    swapped = wrong[1::-1] + wrong[2:]
    is_other_vowel = meant[1:] == wrong[1:] and set(meant[:1] + wrong[:1]) <= set("aeiou")
    return meant in (wrong[1:], swapped) or meant[1:] == wrong or is_other_vowel


class ToolNames:
    def __init__(self, tools: Sequence[Tool], allowed: Set[str] | None = None) -> None:
        self._tools = {tool.name: tool for tool in tools}
        self._allowed = allowed

    @cached_property
    def _by_folded(self) -> dict[str, list[Tool]]:
        """A tool in a namespace is also under its own name."""
        tools = defaultdict(list)
        for name, tool in self._tools.items():
            for spelling in {_folded(name), _folded(name.rpartition("__")[2])}:
                tools[spelling].append(tool)
        return tools

    def allows(self, name: str) -> bool:
        return self._allowed is None or name in self._allowed

    def find(self, written: str) -> list[Tool]:
        """Those that it names, apart from case, punctuation and the usual affixes."""
        stems = list(_without_affixes(written))
        for stem in stems:
            if stem in self._tools:
                return [self._tools[stem]]
        return next(filter(None, (self._by_folded.get(_folded(stem)) for stem in stems)), [])

    def find_misspelt(self, written: str) -> list[Tool]:
        stems = set(map(_folded, _without_affixes(written)))
        return [tool for name, tool in self._tools.items() if any(_is_typo(s, name) for s in stems)]
