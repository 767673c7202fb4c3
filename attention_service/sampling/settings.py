"""How a request wants its tokens picked, and the defaults for what it leaves unset."""

import logging
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from moesplit.config.groups import SamplingConfig
from moesplit.errors import InvalidRequest
from moesplit.v1 import inference_pb2 as pb
from moesplit.weights.metadata import Metadata
from moesplit.wire.request_limits import BIAS_RANGE, SAMPLING_RANGES, check_texts

log = logging.getLogger(__name__)

_FILE_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
DEFAULTED = tuple(SAMPLING_RANGES)  # the fields that a server can have its own default for


def _check(name: str, value: float, low: float, high: float) -> None:
    if not (low <= value <= high and math.isfinite(value)):
        allowed = f"{low:g} or more" if high == math.inf else f"from {low:.10g} to {high:.10g}"
        raise InvalidRequest(f"{name} must be {allowed}, not {value:g}")


@dataclass(frozen=True, slots=True)
class Sampling:
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    penalty_last_n: int = -1
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_penalty_last_n: int = -1
    dry_sequence_breakers: tuple[str, ...] = ("\n", ":", '"', "*")

    def __post_init__(self) -> None:
        for name, (low, high) in SAMPLING_RANGES.items():
            _check(name, getattr(self, name), low, high)
        check_texts("dry_sequence_breakers", self.dry_sequence_breakers)
        for token, bias in self.logit_bias.items():
            _check(f"logit_bias of token {token}", bias, *BIAS_RANGE)

    @classmethod
    def defaults(cls, file: Metadata, config: SamplingConfig) -> "Sampling":
        sampling = cls()
        for name, suffix in _FILE_KEYS.items():
            key = f"general.sampling.{suffix}"
            value = file.metadata.get(key)
            if value is None:
                continue
            try:  # to llama.cpp, a negative top-k keeps all
                chosen: Any = max(0, int(value)) if name == "top_k" else float(value)
                sampling = replace(sampling, **{name: chosen})
            except (InvalidRequest, TypeError, ValueError, OverflowError):
                log.warning("ignoring %s in %s, which is %.40r", key, file.path.name, value)
        given = {name: value for name, value in asdict(config).items() if value is not None}
        return replace(sampling, **given)

    def overridden_by(self, wanted: pb.Sampling) -> "Sampling":
        given = {descriptor.name: value for descriptor, value in wanted.ListFields()}
        given["logit_bias"] = dict(wanted.logit_bias)
        if wanted.HasField("dry_sequence_breakers"):
            given["dry_sequence_breakers"] = tuple(wanted.dry_sequence_breakers.texts)
        return replace(self, **given)

    def to_proto(self) -> pb.Sampling:
        return pb.Sampling(**{name: getattr(self, name) for name in DEFAULTED})

    def __str__(self) -> str:
        usual = Sampling()
        shown = [
            n for n in DEFAULTED if n == "temperature" or getattr(self, n) != getattr(usual, n)
        ]
        return ", ".join(f"{name} {getattr(self, name):g}" for name in shown)
