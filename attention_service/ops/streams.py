"""The ops for rows that hold several streams of equal width, side by side."""

from typing import Protocol

from attention_service.ops.arguments import Function, Tensor, Weights


class StreamOps(Protocol):
    def columns(self, x: Tensor, first: int, count: int) -> Tensor: ...

    def join(self, *parts: Tensor) -> Tensor:
        """Side by side."""

    def weigh(self, x: Tensor, vector: Weights) -> Tensor:
        """Each column times its own factor."""

    def apply(self, function: Function, x: Tensor, factor: float = 1.0) -> Tensor:
        """The function of factor * x. The signed root is sign(x) * sqrt(max(|x|, 1e-6))."""

    def dots(self, x: Tensor, y: Tensor | None, size: int) -> Tensor:
        """The sum of x * y, or of x, over each run of so many columns."""

    def mix(self, x: Tensor, weights: Tensor | None, streams: int) -> Tensor:
        """Weighted sums of x's streams, where weights is [source, target]. By default, the mean."""

    def sinkhorn(
        self, logits: Tensor, streams: int, iterations: int, epsilon: float
    ) -> list[Tensor]:
        """Weights to read streams by, to write them by, and to carry them over by.

        The first are sigmoid + epsilon, and the second 2 * sigmoid. The last are [source, target]:
        a softmax over targets, plus epsilon, then normalised over sources and targets in turn.
        """
