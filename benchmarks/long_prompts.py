"""A long prompt's first token: cold, on its second turn, and while another client streams."""

import argparse
import random
import threading
import time
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

from benchmarks.support.services import serving, summary
from moesplit.bench.cases import FLAT_TEMPERATURE
from moesplit.client import InferenceClient

_PROMPT_TOKENS, _ANSWER_TOKENS, _REPLY_TOKENS = 4000, 40, 24


def _first_token(
    client: InferenceClient, prompt: list[int], tokens: int = 1
) -> tuple[float, list[int]]:
    """The seconds until then, and the whole answer."""
    start = time.perf_counter()
    responses = client.generate(prompt, max_tokens=tokens, ignore_eos=True)
    arrivals = [(time.perf_counter(), token.id) for r in responses for token in r.tokens]
    return arrivals[0][0] - start, [token for _, token in arrivals]


def _beside_a_stream(client: InferenceClient, prompt: list[int]) -> tuple[float, float]:
    """The seconds to the prompt's first token, and the stream's longest gap meanwhile."""
    arrivals: list[float] = []
    streaming, done = threading.Event(), threading.Event()

    def stream() -> None:
        for response in client.generate([5, 6], temperature=FLAT_TEMPERATURE, ignore_eos=True):
            if response.tokens:
                arrivals.append(time.perf_counter())
                streaming.set()
            if done.is_set():
                return

    (thread := threading.Thread(target=stream)).start()
    streaming.wait()
    seconds, _ = _first_token(client, prompt)
    done.set()
    thread.join()
    return seconds, max(after - before for before, after in pairwise(arrivals))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    arguments, chance = parser.parse_args(), random.Random(0)
    figures = defaultdict(list)
    with serving(arguments.model) as server:
        client = server.client
        vocabulary = range(client.model_info().vocabulary_size)
        _first_token(client, chance.choices(vocabulary, k=512))
        for _ in range(arguments.rounds):
            prompt = chance.choices(vocabulary, k=_PROMPT_TOKENS)
            cold, answer = _first_token(client, prompt, _ANSWER_TOKENS)
            again, _ = _first_token(
                client, prompt + answer + chance.choices(vocabulary, k=_REPLY_TOKENS)
            )
            shared, gap = _beside_a_stream(client, chance.choices(vocabulary, k=_PROMPT_TOKENS))
            figures["s cold"].append(cold)
            figures["s on the second turn"].append(again)
            figures["s beside a stream"].append(shared)
            figures["s in that stream's longest gap"].append(gap)
    for name, values in figures.items():
        print(summary(values, 3), name)


if __name__ == "__main__":
    main()
