"""A torch device, and the form of the torch backend that suits it."""

import torch

from attention_service.backends.cuda_graphs import CudaCapture
from attention_service.backends.torch_backend import TorchBackend
from attention_service.batch import Limits
from attention_service.survey import Survey
from moesplit.errors import MoesplitError


class TorchDevice:
    def __init__(self, device: str, threads: int | None) -> None:
        try:
            target = torch.zeros(1, device=device).device
            torch.zeros(1, device=target).cpu()
        except (RuntimeError, AssertionError, ImportError) as error:  # each backend has its own
            cause = str(error).strip().partition("\n")[0][:200]
            raise MoesplitError(
                f"torch cannot use {device!r} ({cause}); try --device cpu"
            ) from None
        if threads:
            torch.set_num_threads(threads)
        self._target, self.is_host = target, target.type == "cpu"
        if target.type == "cuda":
            torch.cuda.set_device(target)

    def free_bytes(self) -> int | None:
        return torch.cuda.mem_get_info(self._target)[0] if self._target.type == "cuda" else None

    def weight_bytes(self, survey: Survey) -> int:
        return 4 * survey.weight_values

    def start(self, limits: Limits, hidden_size: int) -> TorchBackend:
        capture = CudaCapture(self._target) if self._target.type == "cuda" else None
        return TorchBackend(self._target, limits, hidden_size, capture)
