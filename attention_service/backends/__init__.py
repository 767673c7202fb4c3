"""Chooses the backend that `--backend` and `--device` ask for."""

import logging
import shutil
import sys
from importlib.util import find_spec

from attention_service.backends.base import Backend
from attention_service.backends.native import NativeBackend
from attention_service.batch import Limits
from moesplit.cpu import Cpu
from moesplit.errors import MoesplitError

log = logging.getLogger(__name__)

_INSTALL_TORCH = f"in moesplit's folder, run `{sys.executable} -m pip install '.[gpu]'`"


def _best_device() -> str:
    if not shutil.which("nvidia-smi"):  # importing torch takes seconds, so look for a driver first
        return "cpu"
    if find_spec("torch") is None:
        log.warning("using the CPU, though there is an NVIDIA driver; %s", _INSTALL_TORCH)
        return "cpu"
    import torch

    if torch.cuda.is_available():
        return "cuda:0"
    log.warning("using the CPU: there is an NVIDIA driver, but torch finds no GPU")
    return "cpu"


def start_backend(
    kind: str, device: str, threads: int | None, limits: Limits, hidden_size: int
) -> Backend:
    if device == "auto":
        device = "cpu" if kind == "native" else _best_device()
    if kind == "native" and device != "cpu":
        raise MoesplitError(f"the native backend runs only on the CPU, not on {device}")
    if kind != "torch" and device == "cpu":
        return NativeBackend(Cpu.start(threads), limits, hidden_size)
    if find_spec("torch") is None:
        raise MoesplitError(f"the torch backend on {device} needs torch; {_INSTALL_TORCH}")

    import torch

    from attention_service.backends.cuda_graphs import CudaCapture
    from attention_service.backends.torch_backend import TorchBackend

    try:
        target = torch.zeros(1, device=device).device
        torch.zeros(1, device=target).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:  # each backend has its own
        cause = str(error).strip().partition("\n")[0][:200]
        raise MoesplitError(f"torch cannot use {device!r} ({cause}); try --device cpu") from None
    if threads:
        torch.set_num_threads(threads)
    if target.type != "cuda":
        return TorchBackend(target, limits, hidden_size, None)
    torch.cuda.set_device(target)
    return TorchBackend(target, limits, hidden_size, CudaCapture(target))
