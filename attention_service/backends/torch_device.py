"""A torch device, and the form of the torch backend that suits it."""

import logging
import os
import shutil
import sysconfig
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import torch

from attention_service.backends.base import INSTALL_GPU_EXTRA, Backend, DeviceExperts, Nodes
from attention_service.backends.device_experts.experts import TorchDeviceExperts
from attention_service.backends.device_experts.streams import transfers_for
from attention_service.backends.start_check.arguments import find
from attention_service.backends.start_check.check import StartCheck
from attention_service.backends.start_check.experts import check_experts
from attention_service.backends.start_check.fallback import ALL, is_named, require_known
from attention_service.backends.start_check.faults import KernelFailure, cause_of, contained
from attention_service.backends.torch.backend import TorchBackend
from attention_service.backends.torch.cuda_graphs import CudaCapture
from attention_service.backends.torch.experts import ExpertOps, PlainExpertOps
from attention_service.backends.torch.ops import TorchOps
from attention_service.backends.torch.panels import PanelMatrix, PanelOps
from attention_service.batch import Limits
from attention_service.layers.decoder import Decoder
from attention_service.memory.expert_memory import ExpertMemory
from attention_service.memory.footprint import ModelFootprint
from moesplit.errors import MoesplitError
from moesplit.host import system
from moesplit.v1 import inference_pb2 as pb
from moesplit.weights.checkpoint import Checkpoint

log = logging.getLogger(__name__)


def _opened(name: str) -> torch.device:
    if name.startswith("cuda") and not torch.cuda.is_available():
        cause = (
            "torch finds no GPU; check the driver with `nvidia-smi`"
            if torch.version.cuda
            else f"this torch was built without CUDA; uninstall it, and {INSTALL_GPU_EXTRA}"
        )
        raise MoesplitError(f"cannot use --device {name}: {cause}, or use --device cpu")
    try:
        probe = torch.zeros(1, device=name)
        probe.cpu()
    except (RuntimeError, AssertionError, ImportError) as error:  # each kind of device has its own
        cause = str(error).strip().partition("\n")[0][:200]
        raise MoesplitError(f"torch cannot use {name!r} ({cause}); try --device cpu") from None
    return probe.device


def triton_obstacle(capability: tuple[int, int]) -> str | None:
    if find_spec("triton") is None:
        return f"Triton is missing; {INSTALL_GPU_EXTRA}"
    if capability < (8, 0):
        return "the kernels need compute capability 8.0 (Ampere) or later"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler; install gcc"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Triton needs Python's headers; install python3-dev"
    return None


def _kernel_obstacle(target: torch.device, plain_ops: Sequence[str]) -> str | None:
    if is_named(ALL, plain_ops):
        return f"--plain-ops {ALL} is given"
    if target.type == "cuda":
        return triton_obstacle(torch.cuda.get_device_capability(target))
    return None if target.type == "cpu" else f"they do not run on {target.type}"


def _choose_ops(
    target: torch.device, plain_ops: Sequence[str]
) -> tuple[type[TorchOps], str | None]:
    """With the reason, if the plain ops take the place of the kernels."""
    obstacle = _kernel_obstacle(target, plain_ops)
    if obstacle:
        return PanelOps, obstacle
    if target.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        if plain_ops:
            log.warning("--plain-ops does nothing, since torch runs no GPU kernels on the CPU")
        return TorchOps, None
    try:
        from attention_service.backends.triton.ops import TritonOps
    except Exception as error:  # a Triton of another version may raise anything
        return PanelOps, f"they cannot be imported ({cause_of(error)})"
    require_known(plain_ops, TritonOps)
    return TritonOps, None


class TorchDevice:
    def __init__(self, name: str, threads: int | None, plain_ops: Sequence[str] = ()) -> None:
        self._target = target = _opened(name)
        self.name = str(target)
        self.is_host = target.type == "cpu"
        if threads:
            torch.set_num_threads(threads)
        if target.type == "cuda":
            torch.cuda.set_device(target)
        self._threads = threads or system.usable_threads()
        self._plain_ops = plain_ops
        self._ops_type, self.plain_reason = _choose_ops(target, plain_ops)
        self._has_kernels = self._ops_type not in (TorchOps, PanelOps)
        if self.plain_reason:
            log.warning("the slower, plain ops replace all kernels, since %s", self.plain_reason)

    def free_bytes(self) -> int | None:
        return torch.cuda.mem_get_info(self._target)[0] if self._target.type == "cuda" else None

    def weight_bytes(self, footprint: ModelFootprint) -> int:
        return (
            4 * footprint.weight_values
            if self._ops_type is TorchOps
            else footprint.gpu_weight_bytes
        )

    def start(self, limits: Limits, input_width: int) -> TorchBackend:
        has_graphs = self._has_kernels and not self.is_host
        capture = CudaCapture(self._target) if has_graphs else None
        return TorchBackend(self._ops_type(self._target, limits), input_width, capture)

    @property
    def is_fast_at_experts(self) -> bool:
        """The plain ops are slower than a node."""
        return self._has_kernels and not self.is_host

    def load_experts(
        self, checkpoint: Checkpoint, memory: ExpertMemory, nodes: Nodes
    ) -> TorchDeviceExperts:
        ops: ExpertOps = PlainExpertOps()
        if self._has_kernels:
            from attention_service.backends.triton.experts.ops import TritonExpertOps

            ops = TritonExpertOps()
        transfers = transfers_for(self._target)
        return TorchDeviceExperts(checkpoint, memory, ops, transfers, nodes, self._threads)

    def check_experts(self, experts: DeviceExperts, limits: Limits) -> list[pb.KernelCheck]:
        assert isinstance(experts, TorchDeviceExperts)
        return check_experts(experts, limits, self._plain_ops if self._has_kernels else ())

    def start_check(self, model: Decoder, backend: Backend, tune_s: float) -> StartCheck | None:
        """First times the tile sizes, so that those which will serve are the ones checked."""
        if not self._has_kernels:
            return None
        assert isinstance(backend, TorchBackend)
        check = StartCheck(model, backend, self._plain_ops)  # which notes the weights' checksum
        if tune_s:
            self._tune(find(model, PanelMatrix), tune_s)
        return check

    def _tune(self, matrices: list[PanelMatrix], tune_s: float) -> None:
        from attention_service.backends.triton.tuning import tune

        used = [each for each in matrices if not is_named(f"project:{each.type}", self._plain_ops)]
        try:
            with contained(self._target, "timing the tile sizes", "--tune-time 0"):
                tune(used, self._target, budget_s=tune_s)
        except KernelFailure as failure:
            log.warning("some tile sizes stay as they were, since timing them %s", failure)
