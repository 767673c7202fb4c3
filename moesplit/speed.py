"""The speed cases, timed through the Inference service."""

import random
import time
from dataclasses import dataclass

from moesplit.client import InferenceClient
from moesplit.v1 import inference_pb2 as pb

# Nearly uniform, so that every sequence goes on with random tokens of its own and routes to as many
# experts as real text does. Sampling still costs what it always does.
_TEMPERATURE = 1000.0


@dataclass(frozen=True, slots=True)
class Case:
    description: str
    prompt_tokens: int
    steps: int = 0  # of decoding. With none, the prompt is what is timed
    sequences: int = 1


CASES = {
    "prefill": Case("512 prompt tokens", 512),
    "short": Case("64 prompt tokens", 64),
    "decode": Case("64 tokens, one at a time", 16, 64),
    "batch8": Case("8 sequences decoding together", 16, 32, 8),
    "batch32": Case("32 sequences decoding together", 16, 16, 32),
    "long": Case("4,096 prompt tokens", 4096),
    "deep": Case("decoding after 4,096 tokens", 4096, 32),
}


class Stopwatch:
    def __init__(self, client: InferenceClient, seed: int = 0) -> None:
        self._client = client
        self._random = random.Random(seed)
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
                prompts[0], max_tokens=tokens, temperature=_TEMPERATURE, ignore_eos=True
            )
        else:
            requests = [
                pb.GenerateRequest(
                    prompt=[pb.Piece(ids=pb.TokenIds(ids=prompt))],
                    sampling=pb.Sampling(temperature=_TEMPERATURE),
                    max_tokens=tokens,
                    ignore_eos=True,
                )
                for prompt in prompts
            ]
            responses = (response for _, response in self._client.generate_many(requests))
        arrivals = [time.perf_counter() for response in responses if response.tokens]
        assert len(arrivals) == tokens * len(prompts)
        return arrivals
