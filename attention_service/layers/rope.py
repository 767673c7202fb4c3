"""The frequencies of rotary position embeddings, with linear or YaRN scaling."""

import math
from dataclasses import dataclass

import numpy as np

from moesplit.arrays import Floats
from moesplit.weights.checkpoint import Checkpoint


def yarn_factor(checkpoint: Checkpoint) -> float:
    """1 without YaRN."""
    return checkpoint.number("rope.scaling.factor", 1.0) if _scaling(checkpoint) == "yarn" else 1.0


def _scaling(checkpoint: Checkpoint) -> str:
    kind = checkpoint.get(f"{checkpoint.architecture}.rope.scaling.type", str, "linear")
    if kind not in ("none", "linear", "yarn"):
        raise checkpoint.error(f"uses {kind!r:.40} RoPE scaling; moesplit has linear and YaRN")
    return kind


@dataclass(frozen=True, slots=True)
class Rope:
    frequencies: Floats  # one for each pair that is rotated
    magnitude: float  # of the cosines and sines
    lag: int = 0  # a token takes the angles of the one so far before it

    @classmethod
    def read(
        cls,
        checkpoint: Checkpoint,
        head_dim: int,
        *,
        round_bounds: bool = True,
        beta_fast: float = 32.0,
        amplify: bool = True,
        suffix: str = "",
        base_key: str = "",
        is_scaled: bool = True,
    ) -> "Rope":
        """The options are what GGUF leaves unsaid about YaRN.

        A suffix names the keys of a second RoPE, which is never scaled.
        """
        number = checkpoint.number
        size = checkpoint.size(f"rope.dimension_count{suffix}", head_dim)
        base = number(base_key or f"rope.freq_base{suffix}", 10000.0)
        if size > head_dim or size % 2 or base <= 1:
            raise checkpoint.error(f"cannot rotate {size} of {head_dim} values by the base {base}")
        frequencies = base ** (-np.arange(0, size, 2) / size)
        if suffix or not is_scaled:
            return cls(frequencies.astype(np.float32), 1.0)
        magnitude = 1.0
        factor = yarn_factor(checkpoint)
        if factor != 1:
            trained = checkpoint.count("rope.scaling.original_context_length")
            trained = trained or checkpoint.size("context_length")
            # The pairs that turn so many times within the original context.
            low, high = (
                size * math.log(trained / (2 * math.pi * turns)) / (2 * math.log(base))
                for turns in (
                    number("rope.scaling.yarn_beta_fast", beta_fast),
                    number("rope.scaling.yarn_beta_slow", 1.0),
                )
            )
            if round_bounds:
                low = math.floor(low)
                high = math.ceil(high)
            low = max(low, 0)
            high = min(high, size - 1)
            slowed = np.clip((np.arange(size // 2) - low) / (high - low or 0.001), 0, 1)
            frequencies *= 1 - slowed + slowed / factor
            usual = 1 + 0.1 * math.log(factor) if amplify and factor > 1 else 1.0
            magnitude = number("rope.scaling.yarn_attn_factor", usual)
        elif _scaling(checkpoint) == "linear":
            frequencies /= number("rope.scaling.factor", number("rope.scale_linear", 1.0))
        magnitude *= number("rope.scaling.attn_factor", 1.0)
        return cls(frequencies.astype(np.float32), magnitude)
