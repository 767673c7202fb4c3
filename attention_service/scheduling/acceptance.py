"""How often the prediction block's guesses are right, and what its passes and their checks cost."""

from attention_service.scheduling.costs import Costs

_TIMING_MEMORY, _IDLE_MEMORY = 0.97, 0.998
_LEAST_SLOPE, _MOST_SLOPE = 0.3, 5.0
_STEPS_PER_EVIDENCE = 30
_SLOPE_PRIOR_WEIGHT = 0.3


class Acceptance:
    """Of a draft's first guess, and of a later one that follows a right one.

    The evidence fades with each step, so a block that was given up is tried again in time.
    """

    def __init__(self, prior_weight: float, memory: float) -> None:
        self._prior_weight = prior_weight
        self._memory = memory
        self._hits = [0.0, 0.0]
        self._tries = [0.0, 0.0]

    def rates(self, priors: list[float]) -> list[float]:
        weight = self._prior_weight
        evidence = zip(priors, self._hits, self._tries, strict=True)
        return [(weight * prior + hits) / (weight + tries) for prior, hits, tries in evidence]

    def observe(self, drafted: int, accepted: int) -> None:
        for place in range(min(drafted, accepted + 1)):
            self._hits[place > 0] += place < accepted
            self._tries[place > 0] += 1

    def fade(self) -> None:
        self._hits = [each * self._memory for each in self._hits]
        self._tries = [each * self._memory for each in self._tries]


class MeasuredCosts:
    """Corrects the modelled cost of more tokens by one factor, from neighbouring steps."""

    def __init__(self, costs: Costs) -> None:
        self.of_pass = 0.0  # of the block. As all costs, relative to a step of one token
        self._costs = costs
        self._passes = 0  # the first is slow, and counts half
        self._alike_steps = 0
        self._slope = 1.0
        self._squares = self._products = 0.0  # for least squares
        self._last: tuple[int, float, float] | None = None  # sequences, modelled extra, seconds

    def of_decoding(self, tokens: int) -> float:
        return 1 + self._slope * (self._costs.of_decoding(tokens) - 1)

    @property
    def needs_contrast(self) -> bool:
        """Whether steps have been of one size for long, for the little that is known."""
        return self._alike_steps > _STEPS_PER_EVIDENCE * self._squares + 2

    def observe(self, sequences: int, tokens: int, seconds: float, pass_s: float | None) -> None:
        """A step of decoding, and the mean time of the passes that drafted for it."""
        extra = self._costs.of_decoding(tokens) - 1
        self._alike_steps += 1
        if self._last and self._last[0] == sequences and self._last[1] != extra:
            self._compare(*self._last[1:], extra, seconds)
        self._last = sequences, extra, seconds
        if pass_s is None:  # it all fades, or one slow spell would end the drafts for good
            self._alike_steps = 0
            self.of_pass *= _IDLE_MEMORY
            self._squares *= _IDLE_MEMORY
            self._products *= _IDLE_MEMORY
        else:
            self._passes += 1
            cost = min(1.0, pass_s / seconds) * self.of_decoding(tokens)
            self.of_pass += (cost - self.of_pass) * max(1 - _TIMING_MEMORY, 1 / (1 + self._passes))

    def _compare(self, extra: float, seconds: float, next_extra: float, next_s: float) -> None:
        """Their times are as 1 + slope * extra."""
        self._alike_steps = 0
        ratio = min(max(next_s / seconds, 0.25), 4)
        x = (next_extra - extra) / (1 + self._slope * extra)
        self._squares = _TIMING_MEMORY * self._squares + x * x
        self._products = _TIMING_MEMORY * self._products + x * (ratio - 1)
        slope = (self._products + _SLOPE_PRIOR_WEIGHT) / (self._squares + _SLOPE_PRIOR_WEIGHT)
        self._slope = min(max(slope, _LEAST_SLOPE), _MOST_SLOPE)
