"""The ops on residual streams, in plain torch."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from attention_service.ops import Function

_FUNCTIONS: dict[Function, Callable[[Tensor], Tensor]] = {
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "signed_root": lambda x: x.sign() * x.abs().clamp(min=1e-6).sqrt(),
    "softmax": partial(torch.softmax, dim=1),
}


class TorchStreamOps:
    def columns(self, x: Tensor, first: int, count: int) -> Tensor:
        return x[:, first : first + count].clone(memory_format=torch.contiguous_format)

    def join(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, 1)

    def weigh(self, x: Tensor, vector: Tensor) -> Tensor:
        return x * vector

    def apply(self, function: Function, x: Tensor, factor: float = 1.0) -> Tensor:
        return _FUNCTIONS[function](x if factor == 1 else x * factor)

    def dots(self, x: Tensor, y: Tensor | None, size: int) -> Tensor:
        return torch.unflatten(x if y is None else x * y, 1, (x.shape[1] // size, size)).sum(2)

    def mix(self, x: Tensor, weights: Tensor | None, streams: int) -> Tensor:
        sources = torch.unflatten(x, 1, (streams, x.shape[1] // streams))
        if weights is None:
            return sources.mean(1)
        matrices = torch.unflatten(weights, 1, (streams, weights.shape[1] // streams))
        return (matrices.mT @ sources).flatten(1)

    def sinkhorn(
        self, logits: Tensor, streams: int, iterations: int, epsilon: float
    ) -> list[Tensor]:
        read, write, carry = logits.split([streams, streams, streams**2], 1)
        carry = carry.unflatten(1, (streams, streams)).softmax(2) + epsilon
        for dim in ([2, 1] * iterations)[1:]:
            carry = carry / (carry.sum(dim, keepdim=True) + epsilon)
        return [read.sigmoid() + epsilon, 2 * write.sigmoid(), carry.flatten(1)]
