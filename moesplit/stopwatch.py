"""Times a speed case through the Inference service."""

import random
import time

from moesplit.client import InferenceClient
from moesplit.speed_cases import FLAT_TEMPERATURE, Case
from moesplit.v1 import inference_pb2 as pb


class Stopwatch:
    def __init__(self, client: InferenceClient) -> None:
        self._client = client
        self._random = random.Random(0)
        self._vocabulary = client.model_info().vocabulary_size

    def tokens_per_second(self, case: Case) -> float:
        prompts = [
            self._random.choices(range(self._vocabulary), k=case.prompt_tokens)
            for _ in range(case.sequences)
        ]
        start = time.perf_counter()
        arrivals = self._arrivals(prompts, case.steps + 1)
        if not case.steps:
            return case.prompt_tokens / (arrivals[0] - start)
        # The first tokens all come from one step of prefill, and the clock starts with them.
        return case.sequences * case.steps / (arrivals[-1] - arrivals[0])

    def _arrivals(self, prompts: list[list[int]], tokens: int) -> list[float]:
        if len(prompts) == 1:
            responses = self._client.generate(
                prompts[0], max_tokens=tokens, temperature=FLAT_TEMPERATURE, ignore_eos=True
            )
        else:
            requests = [
                pb.GenerateRequest(
                    prompt=[pb.Piece(ids=pb.TokenIds(ids=prompt))],
                    sampling=pb.Sampling(temperature=FLAT_TEMPERATURE),
                    max_tokens=tokens,
                    ignore_eos=True,
                )
                for prompt in prompts
            ]
            responses = (response for _, response in self._client.generate_many(requests))
        arrivals = [time.perf_counter() for response in responses if response.tokens]
        assert len(arrivals) == tokens * len(prompts)
        return arrivals
