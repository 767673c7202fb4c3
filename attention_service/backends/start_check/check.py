"""Runs the model's own passes, compares each new call of a kernel, and replaces what is wrong."""

import copy
import logging
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from attention_service.backends.stand_ins import EchoExperts
from attention_service.backends.start_check import memory
from attention_service.backends.start_check.arguments import find, signature
from attention_service.backends.start_check.comparison import (
    ROUNDED_TOLERANCE,
    Comparison,
    Malformed,
    OpCall,
)
from attention_service.backends.start_check.differences import described, relative_error
from attention_service.backends.start_check.fallback import (
    ALL,
    FORCED,
    GRAPHS,
    Fallback,
    is_named,
    kernel_name,
)
from attention_service.backends.start_check.faults import KernelFailure, contained
from attention_service.backends.start_check.steps import Trials, TrialStep
from attention_service.backends.torch.backend import TorchBackend
from attention_service.backends.torch.panels import PanelOps
from attention_service.batch import StepBatch
from attention_service.layers.decoder import Decoder
from moesplit.arrays import Floats
from moesplit.errors import MoesplitError
from moesplit.v1 import inference_pb2 as pb

log = logging.getLogger(__name__)

# Tokens and outputs. They reach every matmul kernel with each of its tiles, and fill none evenly.
_EAGER_STEPS = [(1, 1), (2, 2), (3, 3), (15, 15), (31, 0), (63, 63), (67, 67), (301, 3)]
_INTERPRETED_STEPS = [(1, 1), (11, 11), (67, 0)]  # the interpreter is slow, and has no tuned tiles
_ALL_PLAIN = f"--plain-ops {ALL}"


class StartCheck:
    """Call `check_kernels`, capture the graphs, and then call `check_graphs` and `finish`."""

    def __init__(self, model: Decoder, backend: TorchBackend, forced: Sequence[str]) -> None:
        ops = backend.ops
        assert isinstance(ops, PanelOps)
        self._model, self._backend, self._forced = model, backend, forced
        self._device = ops.device
        self._fallback = Fallback(ops)
        self._trials = Trials(ops.limits)
        self._memory = memory.TrialMemory(self._trials, ops.limits, ops.device)
        self._generator = torch.Generator(ops.device).manual_seed(0)
        self._weights = memory.weights_of(model)
        self._weight_addresses = {x.untyped_storage().data_ptr() for x in self._weights}
        self._checksum = memory.checksum(self._weights)
        self._results: dict[str, pb.KernelCheck] = {}
        self._eager_reason = "--plain-ops names them" if is_named(GRAPHS, forced) else None
        self._is_comparing = False
        self._seconds = 0.0

    def check_kernels(self) -> str | None:
        """Returns why steps must run eagerly, if they must."""
        log.info("checking the kernels against the plain ops; the first start also compiles them")
        started_at = time.monotonic()
        self._memory.fill(self._model, self._generator)
        # A plain op may lay its result out differently, which makes new calls of later kernels.
        replaced = None
        while replaced != self._fallback.replaced:
            replaced = set(self._fallback.replaced)
            for step in self._eager_steps() + self._padded_steps():
                self._check_step(step)
        self._fallback.settle()
        if self._eager_reason:
            self._backend.buckets = []
        self._seconds += time.monotonic() - started_at
        return self._eager_reason

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """Around the runner's first steps. A capture that merely fails does not raise."""
        try:
            with contained(self._device, "a first step", _ALL_PLAIN):
                yield
        except KernelFailure as failure:
            raise MoesplitError(f"a first step {failure}; start again with {_ALL_PLAIN}") from None

    def check_graphs(
        self, replay: Callable[[StepBatch], Floats], launch: Callable[[StepBatch], Floats]
    ) -> str | None:
        """Returns why the graphs must be dropped, if they must.

        `launch` makes the launches of a `replay` eagerly, and those have just been checked one by
        one. Against a whole plain pass, rounding would add up over the layers.
        """
        started_at = time.monotonic()
        steps = self._padded_steps()
        if not steps:
            return None
        result = self._result(GRAPHS, ROUNDED_TOLERANCE)
        for step in steps:
            try:
                with contained(self._device, "replaying a graph", self._flag_for(GRAPHS)):
                    actual = torch.tensor(replay(step.batch))
                    expected = torch.tensor(launch(step.batch))
                self._record(result, relative_error(actual, expected), step)
            except KernelFailure as failure:
                result.problem = str(failure)
            if result.problem:
                break
        self._seconds += time.monotonic() - started_at
        return f"a replay {result.problem}" if result.problem else None

    def finish(self) -> pb.DeviceStatus:
        if memory.checksum(self._weights) != self._checksum:
            raise MoesplitError(f"a kernel has overwritten weights; start again with {_ALL_PLAIN}")
        memory.clear(self._model)
        results = list(self._results.values())
        passed = sum(not result.problem for result in results)
        log.info("%d of %d checks passed, in %.1f s", passed, len(results), self._seconds)
        return pb.DeviceStatus(checks=results, check_s=self._seconds)

    def _eager_steps(self) -> list[TrialStep]:
        sizes = _INTERPRETED_STEPS if self._device.type == "cpu" else _EAGER_STEPS
        return [TrialStep(self._trials.batch(*size), None) for size in sizes]

    def _padded_steps(self) -> list[TrialStep]:
        """One for each graph, with a row of padding where it can have one."""
        if self._eager_reason:
            return []
        sizes = [bucket - (bucket > 2) for bucket in self._backend.buckets]
        batches = [self._trials.batch(size, size) for size in sizes]
        return [TrialStep(batch, self._backend.bucket_for(batch)) for batch in batches]

    def _forward(self, step: TrialStep) -> None:
        batch, backend = step.batch, self._backend
        backend.wait()  # for the last upload from the buffers that this one fills
        embedded = backend.load(batch, self._model.embed(batch), step.bucket)
        self._model(backend.ops, EchoExperts(), embedded)
        if self._model.prediction and step.batch.token_ids.size == step.batch.output_rows.size:
            embedded = backend.load(batch, self._model.embed(batch), step.bucket)
            self._model.draft(backend.ops, EchoExperts(), embedded)

    def _check_step(self, step: TrialStep) -> None:
        """Only the first of the calls that are alike is run, since no value is used."""
        results: dict[Hashable, Any] = {}

        def call(op: str, *args: Any, **options: Any) -> Any:
            if self._is_comparing:  # one kernel's op calls another
                return self._fallback.run(op, *args, **options)
            key = op, signature((args, options))
            if key not in results:
                results[key] = self._check_call(self._call_of(op, args, options, step), step)
            return copy.deepcopy(results[key])

        self._fallback.divert(call)
        self._forward(step)

    def _call_of(
        self, op: str, args: tuple[Any, ...], options: dict[str, Any], step: TrialStep
    ) -> OpCall:
        inputs = [
            x
            for x in find((args, options), Tensor)
            if x.is_floating_point()
            and x.untyped_storage().data_ptr() not in self._weight_addresses
        ]
        return OpCall(op, args, options, inputs, len(step.batch.token_ids) if step.bucket else None)

    def _plain_ops(self, step: TrialStep) -> PanelOps:
        """They would read the largest context for each row of a graph, so get the real lengths."""
        plain = self._fallback.plain_ops()
        if step.bucket:
            lengths = (step.batch.positions + 1).tolist() + [1] * step.bucket
            runs = [(range(row, row + 1), lengths[row]) for row in range(step.bucket)]
            plain.step = replace(plain.step, runs=runs)
        return plain

    def _check_call(self, call: OpCall, step: TrialStep) -> Any:
        name = kernel_name(call.op, call.arguments)
        result = self._result(name, call.tolerance)
        if is_named(name, self._forced):
            result.problem = FORCED
        if not result.problem:
            try:
                value, error = self._compare(name, call, step)
                self._record(result, error, step)
                if not result.problem:
                    return value
            except (KernelFailure, Malformed) as failure:
                result.problem = str(failure)
            self._memory.fill(call.arguments, self._generator)  # it may have left NaNs there
        if name not in self._fallback.replaced:
            self._replace(name, call, result.problem)
        return call.on(self._plain_ops(step))

    def _compare(self, name: str, call: OpCall, step: TrialStep) -> tuple[Any, float]:
        def kernel() -> Any:
            with contained(self._device, f"the kernel of {name}", self._flag_for(name)):
                return self._fallback.run(call.op, *call.args, **call.options)

        comparison = Comparison(call, lambda: self._plain_ops(step), self._memory, self._generator)
        self._is_comparing = True
        try:
            return comparison.run(kernel)
        finally:
            self._is_comparing = False

    def _replace(self, name: str, call: OpCall, problem: str) -> None:
        log.warning("the slower, plain path replaces %s, which %s", name, problem)
        self._fallback.replaced.add(name)
        if memory.has_memory(call.arguments) and self._backend.buckets:
            # In a graph it would read the largest context, or be unrolled for every token.
            self._eager_reason = self._eager_reason or f"the plain {call.op} does not suit them"

    def _flag_for(self, name: str) -> str:
        return f"--plain-ops {','.join([*self._forced, name])}"

    def _result(self, name: str, tolerance: float) -> pb.KernelCheck:
        return self._results.setdefault(name, pb.KernelCheck(name=name, tolerance=tolerance))

    def _record(self, result: pb.KernelCheck, error: float, step: TrialStep) -> None:
        result.comparisons += 1
        if error <= result.tolerance:
            result.error = max(result.error, error)
        else:
            result.problem = described(error, f"a step of {step}")
