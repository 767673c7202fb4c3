"""Times a speed case through the Inference service."""

import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from moesplit.bench.cases import FLAT_TEMPERATURE, Case
from moesplit.client import InferenceClient
from moesplit.v1 import inference_pb2 as pb


@dataclass(frozen=True, slots=True)
class Round:
    """One run of a case. The seconds are totals of the steps that it times."""

    tokens_per_s: float
    steps: int
    device_s: float
    hop_s: float
    experts_s: float


class Stopwatch:
    def __init__(self, client: InferenceClient) -> None:
        self._client = client
        self._random = random.Random(0)
        self._vocabulary = client.model_info().vocabulary_size

    def round(self, case: Case) -> Round:
        """Also splits the steps' time. A case of decoding leaves out the steps of its prompts."""
        readings = [self._client.status().activity]

        def after_prompts() -> None:
            if case.steps:
                readings.append(self._client.status().activity)

        speed = self.tokens_per_second(case, after_prompts)
        before = readings[-1]
        after = self._client.status().activity
        return Round(
            speed,
            after.steps - before.steps,
            after.attention_s - before.attention_s,
            after.hop_s - before.hop_s,
            after.experts_s - before.experts_s,
        )

    def tokens_per_second(
        self, case: Case, after_prompts: Callable[[], None] = lambda: None
    ) -> float:
        prompts = [
            self._random.choices(range(self._vocabulary), k=case.prompt_tokens)
            for _ in range(case.sequences)
        ]
        start = time.perf_counter()
        arrivals = self._arrivals(prompts, case.steps + 1, after_prompts)
        if not case.steps:
            return case.prompt_tokens / (arrivals[0] - start)
        # The first tokens all come from one step of prefill, and the clock starts with them.
        return case.sequences * case.steps / (arrivals[-1] - arrivals[0])

    def _arrivals(
        self, prompts: list[list[int]], tokens: int, after_prompts: Callable[[], None]
    ) -> list[float]:
        arrivals = []
        prefilling = set(range(len(prompts)))
        for index, response in self._responses(prompts, tokens):
            if not response.tokens:
                continue
            arrivals.append(time.perf_counter())
            if prefilling == {index}:
                after_prompts()
            prefilling.discard(index)
        assert len(arrivals) == tokens * len(prompts)
        return arrivals

    def _responses(
        self, prompts: list[list[int]], tokens: int
    ) -> Iterator[tuple[int, pb.GenerateResponse]]:
        if len(prompts) == 1:
            responses = self._client.generate(
                prompts[0], max_tokens=tokens, temperature=FLAT_TEMPERATURE, ignore_eos=True
            )
            return ((0, response) for response in responses)
        requests = [
            pb.GenerateRequest(
                prompt=[pb.Piece(ids=pb.TokenIds(ids=prompt))],
                sampling=pb.Sampling(temperature=FLAT_TEMPERATURE),
                max_tokens=tokens,
                ignore_eos=True,
            )
            for prompt in prompts
        ]
        return self._client.generate_many(requests)
