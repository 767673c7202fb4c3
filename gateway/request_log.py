"""What is noted of each request: its line in the log, and its part in the metrics. Never text."""

import logging
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from gateway.metrics import KEY_REQUESTS, KEY_TOKENS, LATENCIES
from moesplit.host.logs import log_request
from moesplit.v1 import inference_pb2 as pb

log = logging.getLogger(__name__)

ID_HEADER = "x-request-id"
_ID = re.compile(r"[!-~]{1,128}")

_current: ContextVar["Record"] = ContextVar("record")


class Record:
    def __init__(self, route: str, given_id: str = "") -> None:
        self.id = given_id if _ID.fullmatch(given_id) else secrets.token_hex(12)
        self.key = ""  # its name
        self.status: int | str = 500
        self.failure = ""  # the kind of one that came after the status
        self.model = ""
        self._route = route
        self._arrived_at = time.monotonic()
        self._prompts: dict[int, pb.Usage] = {}
        self._generated = 0
        self._queue_s: float | None = None
        self._first_token_s: float | None = None
        self._last_token_at: dict[tuple[int, int], float] = {}  # by prompt and choice

    def observe(self, prompt: int, response: pb.GenerateResponse) -> None:
        if not response.choice and response.HasField("usage"):
            self._prompts[prompt] = response.usage
        if not response.tokens:
            return
        now = time.monotonic()
        self._generated += len(response.tokens)
        if self._first_token_s is None:
            self._first_token_s = now - self._arrived_at
            LATENCIES.first_token.observe(self._first_token_s)
            if response.HasField("timings"):
                self._queue_s = response.timings.queue_s
                LATENCIES.queue.observe(self._queue_s)
        if last_at := self._last_token_at.get((prompt, response.choice)):
            LATENCIES.token_gap.observe(now - last_at)
        self._last_token_at[prompt, response.choice] = now

    def finish(self, level: int) -> None:
        tokens = {
            "prompt": sum(usage.prompt_tokens for usage in self._prompts.values()),
            "cached": sum(usage.cached_tokens for usage in self._prompts.values()),
            "generated": self._generated,
        }
        fields: dict[str, str | float | None] = {
            "id": self.id,
            "key": self.key,
            "route": self._route,
            "status": self.status,
            "failure": self.failure,
            "model": self.model,
        }
        if self._prompts:
            KEY_REQUESTS.labels(self.key).inc()
            for kind, count in tokens.items():
                KEY_TOKENS.labels(self.key, kind).inc(count)
                fields[f"{kind}_tokens"] = count
        fields["queue_s"] = self._queue_s
        fields["first_token_s"] = self._first_token_s
        fields["total_s"] = time.monotonic() - self._arrived_at
        log_request(log, level, fields)


@contextmanager
def recording(route: str, given_id: str, level: int = logging.INFO) -> Iterator[Record]:
    record = Record(route, given_id)
    _current.set(record)
    try:
        yield record
    finally:
        record.finish(level)


def current_record() -> Record:
    return _current.get(None) or Record("")
