"""Linear maps, and a norm of groups."""

from dataclasses import dataclass

from attention_service.ops import Branch, Norm, Ops, Tensor, Weights


@dataclass(frozen=True, slots=True)
class Linear:
    matrix: Weights
    bias: Weights | None
    scale: float = 1.0  # on the product

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return project(ops, x, self)[0]

    def branch(self, ops: Ops, x: Tensor) -> Branch:
        """Leaves the bias to the op that takes the result."""
        return branches(ops, x, self)[0]

    def by_heads(self, ops: Ops, x: Tensor) -> Tensor:
        """For a stack of matrices, which has no bias."""
        return self.scaled(ops, ops.project_heads(x, self.matrix))

    def scaled(self, ops: Ops, product: Tensor) -> Tensor:
        return product if self.scale == 1 else ops.scale(product, self.scale)


def branches(ops: Ops, x: Tensor, *maps: Linear) -> list[Branch]:
    """Several maps of one input, as one job, with their biases still to come."""
    products = ops.project(x, *(linear.matrix for linear in maps))
    return [
        Branch(linear.scaled(ops, y), linear.bias) for y, linear in zip(products, maps, strict=True)
    ]


def project(ops: Ops, x: Tensor, *maps: Linear) -> list[Tensor]:
    """The same, with their biases."""
    return [branch.finished(ops) for branch in branches(ops, x, *maps)]


@dataclass(frozen=True, slots=True)
class GroupedNorm:
    """Each group of columns is normalised alone, and has weights of its own."""

    plain: Norm
    vector: Weights

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.weigh(self.plain(ops, x), self.vector)
