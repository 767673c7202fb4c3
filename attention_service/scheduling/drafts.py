"""Guesses a sequence's next tokens from where its last few occurred before."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

NGRAM, MODEL = SOURCES = "ngram", "model"

_SHORTEST_MATCH = 2
_LONGEST_MATCH = 12
# How often the guess after a match of each length is taken to be right, until the request shows.
_PRIORS = (0, 0, 0.2, 0.3, 0.4, 0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.9)
_PRIOR_WEIGHT = 3
_MEMORY = 0.96
_LEAST_CHANCE = 0.15
_LEAST_GAIN = 1.05
_CHARACTERS = 0x110000


@dataclass(frozen=True, slots=True)
class Draft:
    token_ids: Sequence[int] = ()
    chances: Sequence[float] = ()  # that each is right, with all before it
    source: str = NGRAM


class Drafter:
    """It scores its guesses whether or not they are run, so backing off loses nothing."""

    def __init__(self, most_tokens: int) -> None:
        self._most_tokens = most_tokens
        self._text = ""  # a character for each token, since str.rfind is fast and needs no index
        self._source = self._matched = 0  # the end and the length of the earlier occurrence
        self._hits = [prior * _PRIOR_WEIGHT for prior in _PRIORS]
        self._tries = [float(_PRIOR_WEIGHT)] * len(_PRIORS)

    def draft(self, token_ids: list[int]) -> Draft:
        self._follow(token_ids)
        guesses: list[int] = []
        chances = []
        chance = 1.0
        while self._matched and len(guesses) < self._most_tokens:
            length = min(self._matched + len(guesses), _LONGEST_MATCH)
            chance = chance * self._hits[length] / self._tries[length]
            if chance < _LEAST_CHANCE:
                break
            at = self._source + len(guesses)  # in a short loop, it runs into its own guesses
            guess = token_ids[at] if at < len(token_ids) else guesses[at - len(token_ids)]
            if guess < 0:  # it stands for an image
                break
            guesses.append(guess)
            chances.append(chance)
        return Draft(guesses, chances)

    def _follow(self, token_ids: list[int]) -> None:
        fresh = token_ids[len(self._text) :]
        for token in fresh:
            length = self._matched
            if not length:
                break
            right = token == token_ids[self._source]
            self._hits[length] = _MEMORY * self._hits[length] + right
            self._tries[length] = _MEMORY * self._tries[length] + 1
            self._source += 1
            self._matched = min(length + 1, _LONGEST_MATCH) if right else 0
        self._text += "".join([chr(token % _CHARACTERS) for token in fresh])
        # The latest of the longest matches. Each search goes on from where the last one ended.
        text = self._text
        end = len(self._text) - 1
        for length in range(max(_SHORTEST_MATCH, self._matched + 1), _LONGEST_MATCH + 1):
            at = text.rfind(text[-length:], 0, end) if length <= end else -1
            if at < 0:
                break
            end = at + length
            self._source = end
            self._matched = length


@dataclass(frozen=True, slots=True)
class Sizes:
    counts: list[int]  # of each sequence's guesses that are run
    gain: float  # the step's tokens for its cost, over those without drafts


def worthwhile(
    drafts: Sequence[Draft],
    room: int,
    cost_of: Callable[[int], float],
    overhead: float = 0,
    least_gain: float = _LEAST_GAIN,
) -> Sizes:
    """How much of each draft gives the step the most tokens for its cost.

    That is `cost_of` its tokens, and with any guess also `overhead`.
    """
    ranked = sorted(
        ((chance, index) for index, draft in enumerate(drafts) for chance in draft.chances),
        reverse=True,
    )[:room]
    expected = float(len(drafts))
    plain = expected / cost_of(len(drafts))
    best = least_gain
    taken = 0
    for count, (chance, _) in enumerate(ranked, 1):
        expected += chance
        gain = expected / (cost_of(len(drafts) + count) + overhead) / plain
        if gain > best:
            best = gain
            taken = count
    counts = [0] * len(drafts)
    for _, index in ranked[:taken]:
        counts[index] += 1
    return Sizes(counts, best if taken else 1.0)
