"""Norms and linear maps."""

from dataclasses import dataclass

from attention_service.ops import Ops, Tensor, Weights


@dataclass(frozen=True, slots=True)
class Norm:
    vector: Weights
    epsilon: float

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.vector, self.epsilon)


@dataclass(frozen=True, slots=True)
class Linear:
    matrix: Weights
    bias: Weights | None

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return project(ops, x, self)[0]


def project(ops: Ops, x: Tensor, *maps: Linear) -> list[Tensor]:
    """Several maps of one input, as one job."""
    products = ops.project(x, *(linear.matrix for linear in maps))
    return [
        y if linear.bias is None else ops.add_bias(y, linear.bias)
        for y, linear in zip(products, maps, strict=True)
    ]
