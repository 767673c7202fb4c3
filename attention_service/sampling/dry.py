"""DRY: a penalty on the tokens that would extend a repeat, which grows with its length."""

from array import array
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from attention_service.sampling.settings import Sampling

_LONGEST = 256  # tokens of a repeat that are told apart in a prompt
_MOST_PENALTY = 1e20


class Dry:
    """Follows each earlier place where the text ends as it does now, and for how many tokens."""

    def __init__(
        self, sampling: Sampling, prompt: Sequence[int], spelling: Callable[[int], bytes]
    ) -> None:
        self._sampling = sampling
        self._spelling = spelling
        self._breakers = [text.encode() for text in sampling.dry_sequence_breakers]
        self._tail_bytes = max(map(len, self._breakers), default=0)
        self._tail = b""  # of the text
        self._tokens = array("i", prompt[:-_LONGEST])
        self._unbroken = len(self._tokens)  # tokens since the last breaker
        self._ends: NDArray[np.int64] = np.empty(0, np.int64)
        self._lengths: NDArray[np.int64] = np.empty(0, np.int64)
        for token in prompt[-_LONGEST:]:
            self.add(token)

    def add(self, token: int) -> None:
        tokens = self._tokens
        spelling = self._spelling(token)
        text = self._tail + spelling
        is_broken = any(each in text[-(len(spelling) + len(each) - 1) :] for each in self._breakers)
        self._tail = text[-self._tail_bytes :] if self._breakers else b""
        self._unbroken = 0 if is_broken and spelling else self._unbroken + 1

        ends = np.flatnonzero(np.frombuffer(tokens, np.int32) == token)
        lengths = np.ones_like(ends)
        _, now, before = np.intersect1d(ends, self._ends + 1, True, True)
        lengths[now] += self._lengths[before]
        self._ends = ends
        self._lengths = lengths
        tokens.append(token)

    def penalties(self) -> dict[int, float]:
        sampling = self._sampling
        last_n = sampling.dry_penalty_last_n
        first = 0 if last_n < 0 else max(0, len(self._tokens) - last_n)
        lengths = np.minimum(self._lengths, self._ends + 1 - first).clip(max=self._unbroken)
        repeats = np.flatnonzero(lengths >= max(1, sampling.dry_allowed_length))
        repeats = repeats[np.argsort(-lengths[repeats])]
        following = np.frombuffer(self._tokens, np.int32)[self._ends[repeats] + 1]
        tokens, longest = np.unique(following, return_index=True)
        with np.errstate(over="ignore"):
            growth = float(sampling.dry_base) ** (
                lengths[repeats[longest]] - sampling.dry_allowed_length
            )
            sizes = np.minimum(sampling.dry_multiplier * growth, _MOST_PENALTY)
        return {
            token: size
            for token, size in zip(tokens.tolist(), sizes.tolist(), strict=True)
            if not any(breaker in self._spelling(token) for breaker in self._breakers)
        }
