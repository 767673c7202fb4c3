"""Expert layers over temporary files, for using the kernel without a model."""

import tempfile
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from moesplit import _kernels
from moesplit.arrays import Floats
from moesplit.host.cpu import Cpu, grid_of
from moesplit.weights.gating import Gating


def stored_layer(
    cpu: Cpu, kinds: Sequence[str], data: Sequence[NDArray[np.uint8]], biases: Sequence[Floats] = ()
) -> _kernels.ExpertLayer:
    """Gate, up and down are [experts, rows, bytes]. With biases, the activation is gpt-oss's."""
    stored = []
    with tempfile.TemporaryFile() as file:
        for kind, part, bias in zip(
            kinds, data, biases or [np.empty(0, np.float32)] * 3, strict=True
        ):
            stored.append(
                (
                    kind,
                    _kernels.File(file.fileno()),
                    file.tell(),
                    part[0].nbytes,
                    grid_of(kind),
                    bias,
                    np.empty(0, np.float32),
                )
            )
            file.write(part.tobytes())
    (experts, width, _), hidden, (gate, up, down) = data[0].shape, data[2].shape[1], stored
    activation = _kernels.Activation.CLAMPED_SWIGLU if biases else _kernels.Activation.SWIGLU
    return _kernels.ExpertLayer(
        cpu.native, experts, hidden, width, gate, up, down, Gating(activation).native()
    )
