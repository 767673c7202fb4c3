"""Loads a model onto its device, and has the device's kernels checked before they serve."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from attention_service.backends.base import Backend, Device, is_out_of_memory
from attention_service.backends.stand_ins import HostExperts
from attention_service.batch import Limits
from attention_service.layers.decoder import Decoder
from attention_service.models import load_model
from attention_service.runner.graph_runner import Exchanger, GraphRunner
from moesplit._kernels import PAGE_TOKENS
from moesplit.errors import MoesplitError
from moesplit.v1 import inference_pb2 as pb
from moesplit.weights.checkpoint import Checkpoint

if TYPE_CHECKING:  # it needs torch
    from attention_service.backends.start_check.check import StartCheck


@runtime_checkable
class KernelDevice(Protocol):
    """A device that may have kernels, and plain ops to fall back on."""

    plain_reason: str | None

    def start_check(
        self, model: Decoder, backend: Backend, tune_s: float
    ) -> "StartCheck | None": ...


@dataclass(frozen=True, slots=True)
class LoadedModel:
    backend: Backend
    runner: GraphRunner
    at_start: pb.DeviceStatus

    def status(self) -> pb.DeviceStatus:
        status = pb.DeviceStatus(eager_reason=self.runner.eager_reason or "")
        status.MergeFrom(self.at_start)
        return status


def _checked(check: "StartCheck", model: Decoder, backend: Backend) -> LoadedModel:
    eager_reason = check.check_kernels()
    with check.capturing():
        runner = GraphRunner(model, backend, HostExperts())
    if not (eager_reason or runner.eager_reason):
        eager_reason = check.check_graphs(runner.step)
    if eager_reason:
        runner.drop_graphs(eager_reason)
    return LoadedModel(backend, runner, check.finish())


def _load(checkpoint: Checkpoint, device: Device, limits: Limits, tune_s: float) -> LoadedModel:
    backend = device.start(limits, checkpoint.size("embedding_length"))
    model = load_model(checkpoint, backend.ops)
    plain_reason = None
    if isinstance(device, KernelDevice):
        check = device.start_check(model, backend, tune_s)
        if check:
            return _checked(check, model, backend)
        plain_reason = device.plain_reason
    runner = GraphRunner(model, backend, HostExperts())
    return LoadedModel(backend, runner, pb.DeviceStatus(plain_reason=plain_reason or ""))


def load(
    checkpoint: Checkpoint, device: Device, limits: Limits, fleet: Exchanger, tune_s: float = 0
) -> LoadedModel:
    """Nothing is sent to the fleet, whose nodes may still be loading."""
    try:
        loaded = _load(checkpoint, device, limits, tune_s)
    except ValueError as error:  # a size that the kernels refuse
        raise checkpoint.error(f"cannot be run: {error}") from None
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise MoesplitError(
            f"there is no room for the weights, a KV cache of {limits.pages * PAGE_TOKENS} tokens "
            f"and a full step; lower {'--state-memory, ' * bool(limits.states)}--kv-tokens or "
            "--chunk-tokens, or try --kv-type q8 or --device cpu"
        ) from None
    loaded.runner.use_fleet(fleet)
    loaded.at_start.backend = str(loaded.backend)
    return loaded
