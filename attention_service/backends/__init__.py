"""Chooses the backend that `--backend` and `--device` ask for."""

import logging
from collections.abc import Sequence
from importlib.util import find_spec

from attention_service.backends.base import INSTALL_GPU_EXTRA, Device
from attention_service.backends.native import NativeDevice
from moesplit.errors import MoesplitError
from moesplit.host import system

log = logging.getLogger(__name__)


def _best_device() -> str:
    if not system.has_gpu_driver():  # importing torch takes seconds, so look for a driver first
        return "cpu"
    if find_spec("torch") is None:
        log.warning("using the CPU, though there is an NVIDIA driver; %s", INSTALL_GPU_EXTRA)
        return "cpu"
    import torch

    if torch.cuda.is_available():
        return "cuda:0"
    log.warning("using the CPU: there is an NVIDIA driver, but torch finds no GPU")
    return "cpu"


def choose_device(
    kind: str, device: str, threads: int | None, plain_ops: Sequence[str] = ()
) -> Device:
    if device == "auto":
        device = "cpu" if kind == "native" else _best_device()
    if kind == "native" and device != "cpu":
        raise MoesplitError(f"the native backend runs only on the CPU, not on {device}")
    if kind != "torch" and device == "cpu":
        if plain_ops:
            log.warning("--plain-ops does nothing, since the native backend has no GPU kernels")
        return NativeDevice(threads)
    if find_spec("torch") is None:
        raise MoesplitError(f"the torch backend on {device} needs torch; {INSTALL_GPU_EXTRA}")

    from attention_service.backends.torch_device import TorchDevice

    return TorchDevice(device, threads, plain_ops)
