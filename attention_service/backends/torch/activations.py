"""The activations of feed-forward networks, in plain torch. experts.proto has the formulas."""

from torch import Tensor
from torch.nn import functional

CLAMP, CLAMPED_SLOPE = 7.0, 1.702  # of gpt-oss's activation


def _capped(x: Tensor, limit: float) -> Tensor:
    return (x / limit).tanh() * limit if limit else x


def activated(activation: str, gate: Tensor, up: Tensor, limits: tuple[float, float]) -> Tensor:
    gate_limit, up_limit = limits
    match activation:
        case "glu":
            return gate.sigmoid() * up
        case "geglu":
            return functional.gelu(gate, approximate="tanh") * up
        case "clamped_swiglu":
            gate = gate.clamp(max=CLAMP)
            return gate * (CLAMPED_SLOPE * gate).sigmoid() * (up.clamp(-CLAMP, CLAMP) + 1)
        case "limited_swiglu":
            return functional.silu(gate.clamp(max=gate_limit)) * up.clamp(-up_limit, up_limit)
        case "situ":
            return _capped(gate, gate_limit) * gate.sigmoid() * _capped(up, up_limit)
        case "squared_relu":
            return up.relu().square()
    assert activation == "swiglu"
    return functional.silu(gate) * up
