"""Either encoder on its device, from pixels to embeddings on the host."""

from contextlib import nullcontext

import numpy as np
import torch
from numpy.typing import NDArray

from attention_service.backends.vision import gemma, qwen
from attention_service.backends.vision.weights import Weights
from moesplit.arrays import Floats
from moesplit.host import system
from moesplit.weights.projector import GEMMA, Projector


class Encoder:
    """For the thread that made it. On a GPU it has a stream of its own, so no step waits for it."""

    def __init__(self, file: Projector, device: str, threads: int | None) -> None:
        target = torch.device(device)
        self._stream = None
        if target.type == "cuda":
            torch.cuda.set_device(target)
            self._stream = torch.cuda.Stream(target)
        else:
            torch.set_num_threads(threads or system.usable_threads())
        with self._stream or nullcontext():
            self._weights = Weights(file, target)
        if any(part.has_changed() for part in file.files.values()):
            raise file.error("has been overwritten; restart the attention service")
        self._encode = gemma.encode if file.kind == GEMMA else qwen.encode

    def __call__(self, pixels: NDArray[np.uint8]) -> Floats:
        weights = self._weights
        with torch.inference_mode(), self._stream or nullcontext():
            shades = torch.from_numpy(pixels).to(weights.device) / 255
            embeddings = self._encode(weights, shades).cpu()
        if not embeddings.isfinite().all():
            raise weights.file.error("gives values that are not finite, so it may be damaged")
        return embeddings.numpy()
