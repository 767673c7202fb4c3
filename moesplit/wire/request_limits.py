"""What a request may ask of an attention service. The gateway and the flags keep to the same."""

import math
from collections.abc import Sequence

from moesplit.errors import InvalidRequest

MAX_REQUEST_BYTES = 64 << 20
MAX_DETOKENIZE_IDS = 1 << 20
MAX_CHOICES = 128
MAX_TOP_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
MAX_LISTED = 1024  # stop tokens, bad words or sequence breakers
MAX_IMAGES = 256
MAX_IMAGE_BYTES = 20 << 20
MAX_IMAGE_PIXELS = 64 << 20
MAX_ASPECT_RATIO = 200
BIAS_RANGE = (-100, 100)
SAMPLING_RANGES: dict[str, tuple[float, float]] = {
    "temperature": (0, math.inf),
    "top_k": (0, 2**32 - 1),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.001, 100),
    "penalty_last_n": (-1, 2**31 - 1),
    "dry_multiplier": (0, 100),
    "dry_base": (1, 100),
    "dry_allowed_length": (0, 2**31 - 1),
    "dry_penalty_last_n": (-1, 2**31 - 1),
}


def check_stops(stops: Sequence[str]) -> None:
    if len(stops) > MAX_STOPS or not all(0 < len(stop) <= MAX_STOP_CHARACTERS for stop in stops):
        raise InvalidRequest(
            f"stop takes at most {MAX_STOPS} strings of 1 to {MAX_STOP_CHARACTERS} characters"
        )


def check_texts(name: str, texts: Sequence[str]) -> None:
    if len(texts) > MAX_LISTED or not all(0 < len(text) <= MAX_STOP_CHARACTERS for text in texts):
        raise InvalidRequest(
            f"{name} takes at most {MAX_LISTED} strings of 1 to {MAX_STOP_CHARACTERS} characters"
        )
