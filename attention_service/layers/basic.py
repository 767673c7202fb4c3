"""Linear maps."""

from dataclasses import dataclass

from attention_service.ops import Branch, Ops, Tensor, Weights


@dataclass(frozen=True, slots=True)
class Linear:
    matrix: Weights
    bias: Weights | None

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return project(ops, x, self)[0]

    def branch(self, ops: Ops, x: Tensor) -> Branch:
        """Leaves the bias to the op that takes the result."""
        [product] = ops.project(x, self.matrix)
        return Branch(product, self.bias)


def branches(ops: Ops, x: Tensor, *maps: Linear) -> list[Branch]:
    """Several maps of one input, as one job, with their biases still to come."""
    products = ops.project(x, *(linear.matrix for linear in maps))
    return [Branch(y, linear.bias) for y, linear in zip(products, maps, strict=True)]


def project(ops: Ops, x: Tensor, *maps: Linear) -> list[Tensor]:
    """The same, with their biases."""
    return [branch.finished(ops) for branch in branches(ops, x, *maps)]
