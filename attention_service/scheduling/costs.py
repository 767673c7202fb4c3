"""What a step of some size costs, and how many tokens of prompts one should therefore take."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from attention_service.batch import Chunk
from moesplit._kernels import MAX_TOKENS
from moesplit.config.groups import MAX_STEP_TOKENS

# An expert is bound by arithmetic from about the first count of tokens, and gains nothing beyond
# the second.
ENOUGH_TOKENS = 16
_AMPLE_TOKENS = 128
# A GPU multiplies about so many tokens with an expert in the time that it takes to copy the next.
_STREAMED_TOKENS = 512
GPU_SPEED = 4  # at reading weights, where a node's is 1
_ARITHMETIC = 0.06  # of one more token, where a step of one token costs 1
# Attention over this many positions costs a token about as much as the rest of the model.
_DOUBLING_POSITION = 3000


@dataclass(frozen=True, slots=True)
class Costs:
    sparsity: float  # the share of a layer's experts that one token uses
    expert_share: float  # of the time of a step of one token
    streams: bool = False  # a prompt's experts are copied to the device

    def with_device_experts(self, cached_share: float, streams: bool) -> "Costs":
        experts = self.expert_share * (1 - cached_share + cached_share / GPU_SPEED)
        expert_share = experts / (experts + 1 - self.expert_share)
        return replace(self, expert_share=expert_share, streams=streams)

    @property
    def full_chunk(self) -> int:
        """Larger ones would be no faster, and would keep newcomers waiting."""
        if self.streams:
            return min(MAX_STEP_TOKENS, round(_STREAMED_TOKENS / self.sparsity))
        return min(MAX_TOKENS, max(512, round(_AMPLE_TOKENS / self.sparsity)))

    @property
    def least_chunk(self) -> int:
        """A smaller one would take nearly as long, since it reads the same experts."""
        return round(ENOUGH_TOKENS / self.sparsity)

    def of_decoding(self, tokens: int) -> float:
        """Relative to one token. Each further one wakes more experts, until all are awake."""
        woken = (1 - (1 - self.sparsity) ** tokens) / self.sparsity
        return 1 + self.expert_share * (woken - 1) + _ARITHMETIC * (tokens - 1)


def work_of(start: int, tokens: int) -> float:
    """In units of a token at the start of a prompt."""
    return tokens * (1 + (start + tokens / 2) / _DOUBLING_POSITION)


class Pacer:
    """Keeps steps short while somebody watches their tokens arrive."""

    def __init__(self, step_s: float, least_tokens: int, streams: bool = False) -> None:
        self._streams = streams
        self._step_s = step_s
        self._least_tokens = least_tokens
        self._work_per_s = 0.0

    def prompt_tokens(self, decoding_work: float, deepest: int) -> int:
        spare = self._work_per_s * self._step_s - decoding_work
        return max(self._least_tokens, int(spare / work_of(deepest, 1)))

    def seconds_for(self, start: int, tokens: int) -> float:
        """Of a prompt. It is infinite until one has been timed."""
        return work_of(start, tokens) / self._work_per_s if self._work_per_s else math.inf

    def observe(self, chunks: Iterable[Chunk], seconds: float) -> None:
        sizes = [(chunk.start, len(chunk.token_ids)) for chunk in chunks]
        if sum(tokens for _, tokens in sizes) >= self._least_tokens and seconds > 0:
            rate = sum(work_of(*size) for size in sizes) / seconds
            if self._streams and seconds > self._step_s:
                # Its copies take as long for fewer tokens, so a short step would be slower.
                rate = min(rate, self._work_per_s)
            # It falls at once and rises slowly, since a slow step is the one that shows.
            self._work_per_s = min(rate, 0.75 * (self._work_per_s or rate) + 0.25 * rate)
