"""Checks the experts on the device: their copies and their kernels, against the file's weights."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from attention_service.backends.device_experts.experts import TorchDeviceExperts
from attention_service.backends.device_experts.policy import EMPTY
from attention_service.backends.device_experts.split import Source
from attention_service.backends.start_check.comparison import ROUNDED_TOLERANCE
from attention_service.backends.start_check.differences import described, relative_error
from attention_service.backends.start_check.fallback import EXPERTS, FORCED, is_named
from attention_service.backends.start_check.faults import KernelFailure, contained
from attention_service.backends.torch.experts import ExpertStack, NodeSums, PlainExpertOps, Products
from attention_service.batch import Limits
from attention_service.ops import Routing
from moesplit.v1 import inference_pb2 as pb

_TRIED = 3  # experts in the cache, and others: enough to come back to the first buffer
_REMEDY = "--device-experts 0"


def _spread(experts: list[int]) -> list[int]:
    """With the first and the last."""
    places = np.linspace(0, len(experts) - 1, min(_TRIED, len(experts))).astype(int)
    return [experts[place] for place in places]


class _LayerTrial:
    """Tokens choose among a few of a layer's experts, of which some are cached."""

    def __init__(self, experts: TorchDeviceExperts, layer: int) -> None:
        self._experts = experts
        self._layer = layer
        self._stack = experts.cache.stacks[layer]
        self._device = experts.transfers.device
        self._generator = torch.Generator().manual_seed(0)
        slots = self._stack.slots.tolist()
        self._cached = _spread([expert for expert, slot in enumerate(slots) if slot != EMPTY])
        self._others = _spread([expert for expert, slot in enumerate(slots) if slot == EMPTY])

    def error(self, tokens: int, is_streamed: bool) -> float:
        """The experts that are not cached are streamed, or else left out."""
        ops = self._experts.ops
        hidden, routing = self._inputs(tokens)
        products = self._products(hidden, routing, is_streamed)
        actual = ops.total(products, None)

        plain = PlainExpertOps()
        expected = plain.start(hidden, routing, len(self._stack.slots), in_parts=False)
        plain.multiply(expected, self._from_file(self._cached + self._others * is_streamed))
        error = relative_error(actual, plain.total(expected, None))
        if self._experts.holds_all:
            return error
        nodes = self._node_sums(hidden, is_streamed)
        blank = plain.start(hidden, routing, len(self._stack.slots), in_parts=False)
        added = actual + plain.total(blank, nodes)
        return max(error, relative_error(ops.total(products, nodes), added))

    def _node_sums(self, hidden: Tensor, is_streamed: bool) -> NodeSums:
        new_pinned = self._experts.transfers.new_pinned
        values = new_pinned(hidden.nbytes).view(torch.float32).view_as(hidden)
        values.normal_(generator=self._generator)
        if not is_streamed:
            return NodeSums(values)
        rows = new_pinned(4 * len(hidden)).view(torch.int32)
        return NodeSums(values, rows.random_(-1, len(hidden), generator=self._generator))

    def _inputs(self, tokens: int) -> tuple[Tensor, Routing]:
        shape = tokens, self._experts.top_k
        tried = torch.tensor(self._cached + self._others, dtype=torch.int32)
        ids = tried[torch.arange(tokens * shape[1]).view(shape) % len(tried)]
        weights = torch.rand(shape, generator=self._generator)
        hidden = torch.randn(tokens, self._stack.form.up.columns, generator=self._generator)
        return hidden.to(self._device), Routing(ids.to(self._device), weights.to(self._device))

    def _products(self, hidden: Tensor, routing: Routing, is_streamed: bool) -> Products:
        experts = self._experts
        if not is_streamed:
            return experts.multiply(self._layer, hidden, routing)
        assert experts.streamer
        products = experts.ops.start(hidden, routing, len(self._stack.slots), in_parts=True)
        experts.ops.multiply(products, self._stack)
        for expert in self._others:
            group = experts.streamer.fetch(self._layer, np.array([expert]), Source.FILE)
            experts.streamer.multiply(products, group)
        return products

    def _from_file(self, experts: list[int]) -> ExpertStack:
        """By blocking copies, with no stream or event."""
        memory = torch.empty(len(experts), self._stack.form.nbytes, dtype=torch.uint8)
        self._experts.sources.file.read(self._layer, experts, 1, memory)
        slots = torch.full(self._stack.slots.shape, EMPTY)
        slots[experts] = torch.arange(len(experts))
        return ExpertStack(self._stack.form, memory.to(self._device), slots, self._stack.vectors)


def _steps(experts: TorchDeviceExperts, limits: Limits) -> list[tuple[int, bool]]:
    """Tokens, and whether they are streamed. They reach each kernel with each of its tiles."""
    count = experts.cache.table.shape[1]
    sizes = [1, 2, count // experts.top_k + 1, 33 * count // experts.top_k]
    if isinstance(experts.ops, PlainExpertOps):
        sizes = sizes[1:2]
    sizes = sorted({min(size, limits.step_tokens) for size in sizes})
    return [(size, False) for size in sizes] + [(sizes[-1], True)] * bool(experts.streamer)


def _check_layer(
    experts: TorchDeviceExperts, layer: int, limits: Limits, result: pb.KernelCheck
) -> None:
    trial = _LayerTrial(experts, layer)
    for tokens, is_streamed in _steps(experts, limits):
        with contained(experts.transfers.device, f"the kernel of {result.name}", _REMEDY):
            error = trial.error(tokens, is_streamed)
        result.comparisons += 1
        if error > result.tolerance:
            step = f"a {'streamed ' * is_streamed}step of {tokens} token{'s' * (tokens != 1)}"
            raise KernelFailure(described(error, step))
        result.error = max(result.error, error)


def check_experts(
    experts: TorchDeviceExperts, limits: Limits, forced: Sequence[str]
) -> list[pb.KernelCheck]:
    """One for each kind of layer, up to the first with a problem."""
    layers = {stack.form: layer for layer, stack in reversed(experts.cache.stacks.items())}
    results = []
    for form, layer in layers.items():
        types = "+".join(sorted({matrix.type for matrix in form.matrices}))
        result = pb.KernelCheck(name=f"{EXPERTS}:{types}", tolerance=ROUNDED_TOLERANCE)
        results.append(result)
        try:
            if is_named(result.name, forced):
                raise KernelFailure(FORCED)
            _check_layer(experts, layer, limits, result)
        except KernelFailure as failure:
            result.problem = str(failure)
            break
    return results
