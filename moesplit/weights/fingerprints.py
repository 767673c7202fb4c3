"""Chooses the bytes by which a service tells a changed model file from one that was only touched.

Reading all of them would double the time of a start, and take a node beyond its own share.
"""

from collections.abc import Collection, Iterator

from moesplit.errors import MoesplitError
from moesplit.weights.checkpoint import Checkpoint
from moesplit.weights.companions import NGRAM_TABLE
from moesplit.weights.model_file import PIECE_BYTES, ModelFile
from moesplit.weights.tensors import Tensor

_SAMPLES = 1024  # of all the experts together


def _span(tensor: Tensor) -> range:
    return range(tensor.offset, tensor.offset + tensor.data.size)


def _is_sampled(tensor: Tensor) -> bool:
    return tensor.name.endswith(("_exps.weight", NGRAM_TABLE))


def _samples(span: range, stride: int) -> Iterator[range]:
    for start in range(0, len(span), stride):
        yield span[start : start + PIECE_BYTES]


def remember_contents(checkpoint: Checkpoint, names: Collection[str]) -> list[ModelFile]:
    """Covers the headers and these tensors, but only samples of large experts and n-gram tables.

    Returns the files to watch.
    """
    tensors = [checkpoint.tensors[name] for name in names]
    sampled_bytes = sum(tensor.data.size for tensor in tensors if _is_sampled(tensor))
    stride = max(PIECE_BYTES, sampled_bytes // _SAMPLES)
    spans = {path: [range(size)] for path, size in checkpoint.header_bytes.items()}
    for tensor in tensors:
        span = _span(tensor)
        spans[tensor.path] += _samples(span, stride) if _is_sampled(tensor) else [span]
    for path, file in checkpoint.files.items():
        try:
            file.remember(spans[path])
        except OSError as error:
            raise MoesplitError(f"cannot read {path}: {error.strerror}") from None
    return list(checkpoint.files.values())
