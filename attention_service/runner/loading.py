"""Loads a model onto its device, and has the device's kernels checked before they serve."""

import gc
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from attention_service.backends.base import (
    Backend,
    Device,
    DeviceExperts,
    Exchanger,
    Nodes,
    is_out_of_memory,
)
from attention_service.backends.stand_ins import HostExperts
from attention_service.batch import Limits
from attention_service.layers.decoder import Decoder
from attention_service.memory.expert_memory import ExpertMemory
from attention_service.models import check_model, load_model
from attention_service.runner.graph_runner import GraphRunner
from moesplit._kernels import PAGE_TOKENS
from moesplit.errors import MoesplitError
from moesplit.v1 import inference_pb2 as pb
from moesplit.weights.checkpoint import Checkpoint

if TYPE_CHECKING:  # it needs torch
    from attention_service.backends.start_check.check import StartCheck

log = logging.getLogger(__name__)


@runtime_checkable
class KernelDevice(Protocol):
    """A device that may have kernels, and plain ops to fall back on."""

    plain_reason: str | None

    def start_check(
        self, model: Decoder, backend: Backend, tune_s: float
    ) -> "StartCheck | None": ...

    @property
    def is_fast_at_experts(self) -> bool: ...

    def load_experts(
        self, checkpoint: Checkpoint, memory: ExpertMemory, nodes: Nodes
    ) -> DeviceExperts: ...

    def check_experts(self, experts: DeviceExperts, limits: Limits) -> list[pb.KernelCheck]: ...


@dataclass(frozen=True, slots=True)
class ExpertsWanted:
    """On the device."""

    memory: ExpertMemory
    nodes: Nodes
    limits_without: Callable[[], Limits] | None = None  # for the memory that a failure frees


@dataclass(frozen=True, slots=True)
class _CheckedExperts:
    experts: DeviceExperts | None = None
    checks: Sequence[pb.KernelCheck] = ()
    problem: str = ""


@dataclass(frozen=True, slots=True)
class LoadedModel:
    limits: Limits
    backend: Backend
    runner: GraphRunner
    at_start: pb.DeviceStatus
    experts: DeviceExperts | None
    experts_problem: str

    @property
    def needs_nodes(self) -> bool:
        return not (self.experts and self.experts.holds_all)

    def experts_status(self) -> pb.DeviceExperts:
        if self.experts:
            return self.experts.status()
        return pb.DeviceExperts(problem=self.experts_problem)

    def status(self) -> pb.DeviceStatus:
        status = pb.DeviceStatus(eager_reason=self.runner.eager_reason or "")
        status.MergeFrom(self.at_start)
        return status


def _load_experts(
    checkpoint: Checkpoint, device: KernelDevice, limits: Limits, wanted: ExpertsWanted
) -> _CheckedExperts:
    experts = device.load_experts(checkpoint, wanted.memory, wanted.nodes)
    checks = device.check_experts(experts, limits)
    problem = next((f"{check.name} {check.problem}" for check in checks if check.problem), "")
    if not problem:
        return _CheckedExperts(experts, checks)
    log.warning("the nodes compute all experts, since the device's %s", problem)
    experts.close()
    return _CheckedExperts(None, checks, problem)


def _checked_runner(
    check: "StartCheck", model: Decoder, backend: Backend, experts: DeviceExperts | None
) -> GraphRunner:
    eager_reason = check.check_kernels()
    with check.capturing():
        runner = GraphRunner(model, backend, HostExperts(), experts)
    if not (eager_reason or runner.eager_reason):
        eager_reason = check.check_graphs(runner.step, runner.launch)
    if eager_reason:
        runner.drop_graphs(eager_reason)
    return runner


def _load(
    checkpoint: Checkpoint,
    device: Device,
    limits: Limits,
    tune_s: float,
    wanted: ExpertsWanted | None,
) -> LoadedModel:
    checked = _CheckedExperts()
    if wanted:
        assert isinstance(device, KernelDevice)
        checked = _load_experts(checkpoint, device, limits, wanted)
        if checked.problem and wanted.limits_without:
            gc.collect()  # a failed check's traceback may still hold their memory
            limits = wanted.limits_without()
    backend = device.start(limits, check_model(checkpoint).input_width)
    model = load_model(checkpoint, backend.ops)
    status = pb.DeviceStatus()
    check = None
    if isinstance(device, KernelDevice):
        check = device.start_check(model, backend, tune_s)
        status.plain_reason = device.plain_reason or ""
    if check:
        runner = _checked_runner(check, model, backend, checked.experts)
        status = check.finish()
    else:
        runner = GraphRunner(model, backend, HostExperts(), checked.experts)
    status.checks.extend(checked.checks)
    return LoadedModel(limits, backend, runner, status, checked.experts, checked.problem)


def load(
    checkpoint: Checkpoint,
    device: Device,
    limits: Limits,
    fleet: Exchanger,
    tune_s: float = 0,
    experts: ExpertsWanted | None = None,
) -> LoadedModel:
    """Nothing is sent to the fleet, whose nodes may still be loading."""
    try:
        loaded = _load(checkpoint, device, limits, tune_s, experts)
    except ValueError as error:  # a size that the kernels refuse
        raise checkpoint.error(f"cannot be run: {error}") from None
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        flags = "--device-experts, " * bool(experts) + "--state-memory, " * bool(limits.states)
        raise MoesplitError(
            f"there is no room for the weights, a KV cache of {limits.pages * PAGE_TOKENS} tokens "
            f"and a full step; lower {flags}--kv-tokens or --chunk-tokens, "
            "or try --kv-type q8 or --device cpu"
        ) from None
    if loaded.experts:
        loaded.experts.start()
    loaded.runner.use_fleet(fleet)
    loaded.at_start.backend = str(loaded.backend)
    return loaded
