"""The activation between a feed-forward network's inputs and its down projection."""

import math
from dataclasses import dataclass

from moesplit import _kernels
from moesplit._kernels import Activation
from moesplit.weights.metadata import Metadata

_FIXED = {
    "gemma4": Activation.GEGLU,
    "gpt-oss": Activation.CLAMPED_SWIGLU,
    "minimax-m3": Activation.CLAMPED_SWIGLU,
    "nemotron_h_moe": Activation.SQUARED_RELU,
}


@dataclass(frozen=True, slots=True)
class Gating:
    """experts.proto has the formulas."""

    activation: Activation = Activation.SWIGLU
    limits: tuple[float, float] = (0.0, 0.0)  # of the gate and of up

    @classmethod
    def read(cls, file: Metadata, layer: int, is_routed: bool) -> "Gating":
        if file.architecture in _FIXED:
            return cls(_FIXED[file.architecture])
        if file.architecture == "kimi-k3":
            up_limit = _limit(file, "activation.situ_linear_beta", 0.0, layer)
            return cls(Activation.SITU, (file.number("activation.situ_beta"), up_limit))
        if file.architecture in ("deepseek4", "glm5-next"):
            routed = _limit(file, "swiglu_clamp_exp", 0.0, layer)
            limit = routed if is_routed else _limit(file, "swiglu_clamp_shexp", routed, layer)
            return cls(Activation.LIMITED_SWIGLU, (limit, limit)) if limit else cls()
        return cls()

    @property
    def has_gate(self) -> bool:
        return self.activation != Activation.SQUARED_RELU

    def native(self) -> _kernels.Gating:
        return _kernels.Gating(self.activation, *self.limits)


def _limit(file: Metadata, key: str, default: float, layer: int) -> float:
    """0 for none."""
    limit = file.of_layer(key, float, default, layer)
    return limit if 0 < limit < math.inf else 0.0
