"""What is known of one request's progress, for the log and the histograms."""

import logging
import time
from dataclasses import dataclass, field

from moesplit.host.logs import log_request
from moesplit.v1 import inference_pb2 as pb

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Record:
    arrived_at: float = field(default_factory=time.monotonic)
    queue_s: float | None = None  # until its first step
    first_token_s: float | None = None
    cached_tokens: int | None = None
    generated_tokens: int = 0

    @property
    def age_s(self) -> float:
        return time.monotonic() - self.arrived_at

    def log(self, request: pb.GenerateRequest, prompt_tokens: int, outcome: str) -> None:
        fields: dict[str, str | float | None] = {
            "id": request.request_id,
            "tenant": request.tenant,
            "outcome": outcome,
            "prompt_tokens": prompt_tokens,
            "cached_tokens": self.cached_tokens,
            "generated_tokens": self.generated_tokens,
            "queue_s": self.queue_s,
            "first_token_s": self.first_token_s,
            "total_s": self.age_s,
        }
        log_request(log, logging.INFO, fields)
