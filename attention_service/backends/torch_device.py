"""A torch device, and the form of the torch backend that suits it."""

import logging
import os
import shutil
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import torch

from attention_service.backends.base import INSTALL_GPU_EXTRA
from attention_service.backends.cuda_graphs import CudaCapture
from attention_service.backends.torch_backend import TorchBackend
from attention_service.backends.torch_ops import TorchOps
from attention_service.batch import Limits
from attention_service.survey import Survey
from moesplit.errors import MoesplitError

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


class TorchDevice:
    def __init__(self, name: str, threads: int | None) -> None:
        self._target = target = _opened(name)
        self.is_host = target.type == "cpu"
        if threads:
            torch.set_num_threads(threads)
        self._has_kernels = self.is_host and os.environ.get("TRITON_INTERPRET") == "1"
        if target.type == "cuda":
            torch.cuda.set_device(target)
            if obstacle := triton_obstacle(torch.cuda.get_device_capability(target)):
                log.warning("using plain torch ops, slowly and with weights in f32: %s", obstacle)
            self._has_kernels = not obstacle

    def free_bytes(self) -> int | None:
        return torch.cuda.mem_get_info(self._target)[0] if self._target.type == "cuda" else None

    def weight_bytes(self, survey: Survey) -> int:
        return survey.gpu_weight_bytes if self._has_kernels else 4 * survey.weight_values

    def start(self, limits: Limits, hidden_size: int) -> TorchBackend:
        if not self._has_kernels:
            return TorchBackend(TorchOps(self._target, limits), hidden_size, None)
        from attention_service.backends.triton_ops import TritonOps

        capture = None if self.is_host else CudaCapture(self._target)
        return TorchBackend(TritonOps(self._target, limits), hidden_size, capture)
