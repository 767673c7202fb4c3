"""The time to pick one token from a vocabulary of 150,000."""

import time
from statistics import mean
from typing import Any

import numpy as np

from attention_service.sampling.sampler import Sampler, score
from attention_service.sampling.settings import Sampling
from moesplit._kernels import Logits
from moesplit.host.cpu import chosen_isa

_VOCABULARY, _PROMPT_TOKENS, _ROWS = 150_000, 20_000, 200
_PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.1}
_CASES: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "temperature": {},
    "top-p 0.95": {"top_p": 0.95},
    "top-p 0.5": {"top_p": 0.5},
    "top-k 10,000 and top-p": {"top_k": 10_000, "top_p": 0.95},
    "top-k 40, top-p, min-p": {"top_k": 40, "top_p": 0.95, "min_p": 0.05},
    "the same, and all penalties": {"top_k": 40, "top_p": 0.95, "min_p": 0.05, **_PENALTIES},
}


def main() -> None:
    rng, work = np.random.default_rng(0), Logits(chosen_isa())
    # Far flatter than a model's, which is the slow case for top-p. No row is in the cache.
    rows = rng.standard_normal((_ROWS, _VOCABULARY), np.float32) * 2
    prompt = rng.integers(0, _VOCABULARY, _PROMPT_TOKENS).tolist()
    work.load(rows[0])
    for name, options in [*_CASES.items(), ("20 top logprobs", None)]:
        sampler, times = Sampler(Sampling(**options or {}), prompt), []
        for row in rows:
            start = time.perf_counter()
            score(work, row, 0, 20) if options is None else sampler.sample(work, row)
            times.append((time.perf_counter() - start) * 1e3)
        print(f"{mean(times):.2f} ms, {name}")


if __name__ == "__main__":
    main()
