"""What a request may ask of an attention service. The gateway and the flags keep to the same."""

import math

MAX_REQUEST_BYTES = 64 << 20
MAX_DETOKENIZE_IDS = 1 << 20
MAX_CHOICES = 128
MAX_TOP_LOGPROBS = 20
BIAS_RANGE = (-100, 100)
SAMPLING_RANGES: dict[str, tuple[float, float]] = {
    "temperature": (0, math.inf),
    "top_k": (0, 2**32 - 1),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.001, 100),
}
