"""Decode with and without speculation, on an edit of a given file and on free prose."""

import argparse
import time
from pathlib import Path
from statistics import median

from benchmarks.support.services import serving, summary
from gateway.conversation import Conversation, Message
from gateway.prompting.template import ChatTemplate
from moesplit import sizes
from moesplit.client import InferenceClient

_SOURCE = Path(sizes.__file__).read_text()
_TASKS = {
    "edit": (
        f"```python\n{_SOURCE}```\n\nRewrite this file with the variable `text` renamed "
        "to `written`. Give the whole file, and nothing else.",
        0.0,
    ),
    "prose": ("Write a long story about a ferry that stopped running.", 0.7),
}
_TOKENS = 256


def _decode(client: InferenceClient, task: str, seed: int) -> tuple[float, str]:
    """Tokens per second from the first one on, and the text."""
    message, temperature = _TASKS[task]
    prompt = (
        ChatTemplate(client.model_info()).render(Conversation([Message("user", message)])).pieces
    )
    responses = client.generate(prompt, max_tokens=_TOKENS, temperature=temperature, seed=seed)
    arrivals = [(time.perf_counter(), r.text) for r in responses if r.tokens]
    speed = (len(arrivals) - 1) / (arrivals[-1][0] - arrivals[0][0])
    return speed, "".join(text for _, text in arrivals)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    with (
        serving(arguments.model, "--draft-tokens=0") as plain_server,
        serving(arguments.model) as guessing_server,
    ):
        plain = plain_server.client
        guessing = guessing_server.client
        for task in _TASKS:
            speeds: dict[InferenceClient, list[float]] = {plain: [], guessing: []}
            for seed in range(arguments.rounds):
                texts = set()
                for client in (plain, guessing)[:: 1 if seed % 2 else -1]:
                    speed, text = _decode(client, task, seed)
                    speeds[client].append(speed)
                    texts.add(text)
                assert len(texts) == 1, "speculation changed the answer"
            gain = median(speeds[guessing]) / median(speeds[plain])
            print(
                f"{task}: {summary(speeds[plain])} plain, {summary(speeds[guessing])}, {gain:.2f}x"
            )


if __name__ == "__main__":
    main()
