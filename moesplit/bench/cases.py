"""What `moesplit bench` and the benchmarks time."""

from dataclasses import dataclass

# Nearly uniform, so that every sequence goes on with random tokens of its own and routes to as many
# experts as real text does. Sampling still costs what it always does.
FLAT_TEMPERATURE = 1000.0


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
