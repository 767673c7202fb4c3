"""Runs one call of an op twice, with the kernel and with the plain op, on the same random input.

The input is random, rather than the model's own, so that a tolerance need not allow for a model's
outliers, and so that no error is carried from one op to the next.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from attention_service.backends.start_check.arguments import find
from attention_service.backends.start_check.differences import (
    LEAST_VALUES,
    choice_error,
    relative_error,
)
from attention_service.backends.start_check.memory import TrialMemory, has_memory
from attention_service.backends.torch.choosing import block_scores, weighted_scores
from attention_service.backends.torch.panels import PanelMatrix, PanelOps
from attention_service.ops import Routing

# Products in bf16 are off by about 0.003, and a q8 cache by as much where a code rounds the other
# way. Other ops are in f32, but a GPU's exp, sin and division are approximate.
ROUNDED_TOLERANCE, F32_TOLERANCE = 2e-2, 2e-3
_MOST_NUDGES = 32


class Malformed(Exception):
    """A kernel's result does not have the plain one's shape."""


@dataclass(frozen=True, slots=True)
class OpCall:
    op: str
    args: tuple[Any, ...]
    options: dict[str, Any]
    inputs: list[Tensor]  # the arguments that are activations
    real_rows: int | None  # in a step with padding

    @property
    def arguments(self) -> object:
        return self.args, self.options

    @property
    def tolerance(self) -> float:
        rounds = has_memory(self.arguments) or find(self.arguments, PanelMatrix)
        return ROUNDED_TOLERANCE if rounds else F32_TOLERANCE

    def on(self, ops: PanelOps) -> Any:
        return getattr(ops, self.op)(*self.args, **self.options)


def _shapes(result: object) -> list[object]:
    return [(tuple(x.shape), x.dtype) for x in find(result, Tensor)]


def _sorted(routing: Routing, rows: int | None) -> Routing:
    ids, order = routing.ids[:rows].sort(1)
    return Routing(ids, routing.weights[:rows].gather(1, order))


def _values(result: object, rows: int | None) -> list[Tensor]:
    """All but the routing."""
    routed = [x for routing in find(result, Routing) for x in (routing.ids, routing.weights)]
    return [x[:rows] for x in find(result, Tensor) if not any(x is other for other in routed)]


class Comparison:
    def __init__(
        self,
        call: OpCall,
        plain_ops: Callable[[], PanelOps],
        memory: TrialMemory,
        generator: torch.Generator,
    ) -> None:
        self._call, self._plain_ops = call, plain_ops
        self._memory, self._generator = memory, generator

    def run(self, kernel: Callable[[], Any]) -> tuple[Any, float]:
        """Returns a result to go on with, and the kernel's error."""
        samples: list[list[tuple[Tensor, Tensor]]] = []
        error = 0.0
        for _ in range(LEAST_VALUES):
            for x in self._call.inputs:
                x.normal_(generator=self._generator)
            actual, expected, effects = self._run_both(kernel)
            if _shapes(actual) != _shapes(expected):
                raise Malformed(f"gives {_shapes(actual)} in place of {_shapes(expected)}")
            if self._call.op.startswith("choose_"):
                error = self._key_error(actual)
                samples.append(effects)
                break
            rows = self._call.real_rows
            pairs = list(zip(_values(actual, rows), _values(expected, rows), strict=True))
            samples.append(pairs + effects + self._routing_pairs(actual, expected))
            if all(len(samples) * x.numel() >= LEAST_VALUES for x, _ in pairs if x.numel()):
                break
        for draws in zip(*samples, strict=True):
            sides = [torch.cat(side) if side[1:] else side[0] for side in zip(*draws, strict=True)]
            error = max(error, relative_error(*sides))
        return actual, error

    def _run_both(self, kernel: Callable[[], Any]) -> tuple[Any, Any, list[tuple[Tensor, Tensor]]]:
        """The kernel's result, the plain one, and what each left in the caches and the inputs."""
        call, memory = self._call, self._memory
        before = memory.save(call.arguments)
        inputs = [x.clone() for x in call.inputs]
        expected = call.on(self._plain_ops())
        after = memory.save(call.arguments)
        expected_effects = memory.read(call.arguments)
        memory.restore(call.arguments, before)

        actual = kernel()
        effects = list(zip(memory.read(call.arguments), expected_effects, strict=True))
        memory.restore(call.arguments, after)
        if not all(map(torch.equal, call.inputs, inputs)):
            raise Malformed("overwrites its input")
        return actual, expected, effects

    def _key_error(self, chosen: Tensor) -> float:
        """By the scores, since among thousands of keys some always nearly tie."""
        plain = self._plain_ops()
        step = replace(plain.step, runs=plain.step.runs[: self._call.real_rows])
        match self._call.op, self._call.args:
            case "choose_keys", (q, _, weights, cache, top_k):
                parts = weighted_scores(step, q.finished(plain), weights, cache)
            case "choose_entries", (q, weights, entries, top_k):
                parts = weighted_scores(step, q, weights, entries)
            case "choose_blocks", (q, _, cache, top_k, block):
                parts = block_scores(step, q.finished(plain), cache, block)
        chosen = chosen.view(-1, top_k)
        error = 0.0
        for scores in parts:
            error = max(error, choice_error(chosen[: len(scores)], scores))
            chosen = chosen[len(scores) :]
        return error

    def _routing_pairs(self, actual: object, expected: object) -> list[tuple[Tensor, Tensor]]:
        """The weights in the order of their experts. That of a wrong choice becomes NaN."""
        pairs = []
        for index, routing in enumerate(find(actual, Routing)):
            ours = _sorted(routing, self._call.real_rows)
            theirs = _sorted(find(expected, Routing)[index], self._call.real_rows)
            differs = (ours.ids != theirs.ids).any(1, keepdim=True)
            is_wrong = self._beyond_ties(index, ours.ids, differs)
            weights = ours.weights.where(~is_wrong, math.nan)
            pairs.append((weights, theirs.weights.where(~differs | is_wrong, ours.weights)))
        return pairs

    def _beyond_ties(self, index: int, ids: Tensor, differs: Tensor) -> Tensor:
        """The rows whose choice the plain op makes for no slightly different input either."""
        call = self._call
        inputs = [x.clone() for x in call.inputs]
        for _ in range(_MOST_NUDGES):
            if not differs.any():
                break
            for x, original in zip(call.inputs, inputs, strict=True):
                x.normal_(1, call.tolerance, generator=self._generator).mul_(original)
            nudged = _sorted(find(call.on(self._plain_ops()), Routing)[index], call.real_rows)
            differs = differs & (ids != nudged.ids).any(1, keepdim=True)
        return differs
