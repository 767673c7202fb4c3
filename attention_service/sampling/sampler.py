"""Picks the next token from one row of logits."""

import random
from array import array
from collections.abc import Iterable
from dataclasses import dataclass

from attention_service.sampling.settings import Sampling
from moesplit._kernels import Logits
from moesplit.arrays import Floats
from moesplit.errors import MoesplitError

_DAMAGED = "the model's output is not a number; its file may be damaged"


class DamagedOutput(MoesplitError):
    pass


class _Penalties:
    """What is done to each token's logit, in the arrays that the kernel takes."""

    def __init__(self, sampling: Sampling, prompt: Iterable[int]) -> None:
        self.ids = array("i")
        self.divisors = array("f")
        self.shifts = array("f")
        self._sampling = sampling
        self._places: dict[int, int] = {}
        self._counts: dict[int, int] = {}
        self._active = (
            sampling.presence_penalty
            or sampling.frequency_penalty
            or sampling.repetition_penalty != 1
        )
        for token, bias in sampling.logit_bias.items():
            self.shifts[self._place(token)] = bias
        if sampling.repetition_penalty != 1:
            for token in sorted(set(prompt)):  # in order, for the cache's sake
                self.divisors[self._place(token)] = sampling.repetition_penalty

    def count(self, token: int) -> None:
        if self._active:
            sampling = self._sampling
            place = self._place(token)
            times = self._counts[token] = self._counts.get(token, 0) + 1
            penalty = sampling.presence_penalty + times * sampling.frequency_penalty
            self.shifts[place] = sampling.logit_bias.get(token, 0) - penalty
            self.divisors[place] = sampling.repetition_penalty

    def _place(self, token: int) -> int:
        if token not in self._places:
            self._places[token] = len(self.ids)
            self.ids.append(token)
            self.divisors.append(1)
            self.shifts.append(0)
        return self._places[token]


class Sampler:
    """It has a random generator of its own, so neither other requests nor drafts can affect it."""

    def __init__(self, sampling: Sampling, prompt: Iterable[int] = (), choice: int = 0) -> None:
        seed = None if sampling.seed is None else sampling.seed + (choice << 64)
        self._random = random.Random(seed)
        self._truncation = sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p
        self._penalties = _Penalties(sampling, prompt)

    def sample(self, work: Logits, row: Floats, allowed: bytes | None = None) -> int:
        """`allowed` has a bit for each token."""
        work.load(row)
        penalties = self._penalties
        if penalties.ids:
            work.adjust(penalties.ids, penalties.divisors, penalties.shifts)
        if allowed is not None:
            work.restrict(allowed)
        try:
            token = work.draw(*self._truncation, self._random.random(), self._random.random())
        except ValueError:
            raise DamagedOutput(_DAMAGED) from None
        penalties.count(token)
        return token


@dataclass(frozen=True, slots=True)
class Score:
    logprob: float
    candidates: list[tuple[int, float]]  # likeliest first


def score(work: Logits, row: Floats, token: int, candidates: int) -> Score:
    work.load(row)
    try:
        total = work.log_total()
        ids = work.likeliest(candidates)
    except ValueError:
        raise DamagedOutput(_DAMAGED) from None
    return Score(float(row[token]) - total, [(i, float(row[i]) - total) for i in ids])
