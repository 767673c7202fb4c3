"""Picks the next token from one row of logits."""

import random
from array import array
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from attention_service.sampling.dry import Dry
from attention_service.sampling.settings import Sampling
from moesplit._kernels import Logits
from moesplit.arrays import Floats
from moesplit.errors import MoesplitError

_BAN = 1e25
_DAMAGED = "the model's output is not a number; its file may be damaged"


class DamagedOutput(MoesplitError):
    pass


class _Penalties:
    """What is done to each token's logit, in the arrays that the kernel takes."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int]) -> None:
        self.ids = array("i")
        self.divisors = array("f")
        self.shifts = array("f")
        self._sampling = sampling
        self._places: dict[int, int] = {}
        last_n = sampling.penalty_last_n
        self._active = last_n != 0 and (
            sampling.presence_penalty
            or sampling.frequency_penalty
            or sampling.repetition_penalty != 1
        )
        is_prompt_seen = self._active and sampling.repetition_penalty != 1
        seen = (prompt if last_n < 0 else prompt[-last_n:]) if is_prompt_seen else ()
        self._in_prompt = Counter(seen)
        self._in_answer: Counter[int] = Counter()
        # What is in view, with the counts that have it. It is kept only if some of it will leave.
        self._window = deque((token, self._in_prompt) for token in seen if last_n > 0)
        for token in sorted({*sampling.logit_bias, *self._in_prompt}):  # in order, for the cache
            self._update(token)

    def count(self, token: int) -> None:
        if not self._active:
            return
        self._in_answer[token] += 1
        self._update(token)
        if self._sampling.penalty_last_n > 0:
            self._window.append((token, self._in_answer))
            if len(self._window) > self._sampling.penalty_last_n:
                oldest, counts = self._window.popleft()
                counts[oldest] -= 1
                self._update(oldest)

    def _update(self, token: int) -> None:
        sampling = self._sampling
        place = self._place(token)
        times = self._in_answer[token]
        penalty = sampling.presence_penalty + times * sampling.frequency_penalty if times else 0
        self.shifts[place] = sampling.logit_bias.get(token, 0) - penalty
        self.divisors[place] = sampling.repetition_penalty if times or self._in_prompt[token] else 1

    def _place(self, token: int) -> int:
        if token not in self._places:
            self._places[token] = len(self.ids)
            self.ids.append(token)
            self.divisors.append(1)
            self.shifts.append(0)
        return self._places[token]


class Sampler:
    """It has a random generator of its own, so neither other requests nor drafts can affect it."""

    def __init__(
        self,
        sampling: Sampling,
        prompt: Sequence[int] = (),
        choice: int = 0,
        spelling: Callable[[int], bytes] = lambda token: b"",
    ) -> None:
        seed = None if sampling.seed is None else sampling.seed + (choice << 64)
        self._random = random.Random(seed)
        self._truncation = sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p
        self._penalties = _Penalties(sampling, prompt)
        self._dry = Dry(sampling, prompt, spelling) if sampling.dry_multiplier else None

    def sample(
        self, work: Logits, row: Floats, allowed: bytes | None = None, banned: Iterable[int] = ()
    ) -> int:
        """`allowed` has a bit for each token. A banned one is drawn only if no other is allowed."""
        work.load(row)
        penalties = self._penalties
        if penalties.ids:
            work.adjust(penalties.ids, penalties.divisors, penalties.shifts)
        losses = (self._dry.penalties() if self._dry else {}) | dict.fromkeys(banned, _BAN)
        if losses:
            shifts = array("f", [-loss for loss in losses.values()])
            work.adjust(array("i", losses), array("f", [1]) * len(losses), shifts)
        if allowed is not None:
            work.restrict(allowed)
        try:
            token = work.draw(*self._truncation, self._random.random(), self._random.random())
        except ValueError:
            raise DamagedOutput(_DAMAGED) from None
        penalties.count(token)
        if self._dry:
            self._dry.add(token)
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
