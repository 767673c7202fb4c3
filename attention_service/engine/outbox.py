"""The results on their way from the engine to one gRPC call."""

from queue import SimpleQueue
from typing import NamedTuple

from moesplit.errors import MoesplitError
from moesplit.v1 import inference_pb2 as pb

MAX_UNREAD_TOKENS = 1 << 20  # candidates included


class Result(NamedTuple):
    request_id: int
    outcome: pb.GenerateResponse | MoesplitError
    is_last: bool
    tokens: int = 0


class Outbox:
    """It never makes the engine wait. One thread takes from it."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[list[Result]] = SimpleQueue()
        self._put_tokens = self._taken_tokens = 0  # each has one writer

    @property
    def is_overfull(self) -> bool:
        return self._put_tokens - self._taken_tokens > MAX_UNREAD_TOKENS

    def put(self, results: list[Result]) -> None:
        """Only the engine's results have tokens."""
        if tokens := sum(result.tokens for result in results):
            self._put_tokens += tokens
        self._queue.put(results)

    def get(self) -> list[Result]:
        results = self._queue.get()
        self._taken_tokens += sum(result.tokens for result in results)
        return results
