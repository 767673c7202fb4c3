"""Has Granite write, and records which experts each generated token chose."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from attention_service.backends.base import Exchanger, Pending
from attention_service.backends.native import NativeBackend
from attention_service.batch import Chunk, Limits, StepBatch
from attention_service.models import load_model
from attention_service.runner.graph_runner import GraphRunner
from attention_service.text.tokenizer import Tokenizer
from benchmarks.support.services import one_node
from moesplit._kernels import PAGE_TOKENS
from moesplit.arrays import Floats, Ints
from moesplit.host.cpu import Cpu
from moesplit.v1.inference_pb2 import Piece
from moesplit.weights.checkpoint import Checkpoint

WARM_UP = "warm-up"  # what every cache sees first, and what the fixed list is made from
CONVERSATIONS = {
    WARM_UP: [
        "Explain how vaccines work.",
        "Write a JavaScript function that debounces another, with an example.",
        "Give me advice for a job interview.",
        "Write a C function that reverses a linked list.",
    ],
    "chat": [
        "I am moving to a new city and know nobody there. How do I make friends?",
        "I am rather shy. Which of those would suit me, and why?",
        "What should I say when I first meet my neighbours?",
        "Thank you. Now help me plan my first weekend.",
    ],
    "code": [
        "Write a Python class for a bank account, with deposits, withdrawals and a history.",
        "Add transfers between accounts, with type hints.",
        "Write pytest tests for it.",
        "Now store the accounts in SQLite.",
    ],
    "topics": [
        "Write a ballad about a lighthouse keeper.",
        "Solve 3x^2 - 12x + 9 = 0 step by step, and check both roots.",
        "Erkläre auf Deutsch, wie man Brot backt.",
        "Write SQL that creates tables for a library, and finds overdue books.",
    ],
}
_TURN = (
    "<|start_of_role|>user<|end_of_role|>{}<|end_of_text|>\n"
    "<|start_of_role|>assistant<|end_of_role|>"
)
_ANSWER_TOKENS = 300
_TEMPERATURE = 0.7
_LIMITS = Limits(pages=2048 // PAGE_TOKENS)


class _Listener:
    def __init__(self, fleet: Exchanger) -> None:
        self._fleet = fleet
        self.choices: list[Ints] = []  # of each layer's last token

    def send(self, layer: int, hidden: Floats, ids: Ints, weights: Floats) -> Pending:
        self.choices.append(ids[-1].copy())
        return self._fleet.send(layer, hidden, ids, weights)


def _converse(
    runner: GraphRunner, listener: _Listener, tokenizer: Tokenizer, questions: list[str]
) -> Iterator[Ints]:
    rng = np.random.default_rng(0)
    position = 0
    ids: list[int] = []
    for question in questions:
        ids += tokenizer.encode([Piece(markup=_TURN.format(question))], False)
        for _ in range(_ANSWER_TOKENS):
            listener.choices.clear()
            [logits] = runner.step(StepBatch.pack([Chunk(ids, position, range(_LIMITS.pages), 1)]))
            yield np.stack(listener.choices)
            position += len(ids)
            ids = [int((logits / _TEMPERATURE + rng.gumbel(size=len(logits))).argmax())]
            if ids == [tokenizer.eos_id]:
                break


def record(path: Path) -> dict[str, Ints]:
    """[tokens, layers, top_k] for each conversation."""
    checkpoint = Checkpoint.open_supported(path)
    tokenizer = Tokenizer(checkpoint)
    backend = NativeBackend(Cpu.start(), _LIMITS, checkpoint.size("embedding_length"))
    with one_node(checkpoint) as fleet:
        listener = _Listener(fleet)
        with closing(GraphRunner(load_model(checkpoint, backend.ops), backend, listener)) as runner:
            return {
                name: np.stack(list(_converse(runner, listener, tokenizer, questions)))
                for name, questions in CONVERSATIONS.items()
            }
