"""Prefill and decode for each tensor type, on a copy of a model with random blocks of that type."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.models.random_blocks import random_blocks
from benchmarks.speed import take_turns
from benchmarks.support.peers import add_peer_flags
from benchmarks.support.rewrite import rewrite
from moesplit import _kernels
from moesplit.weights.checkpoint import Checkpoint
from moesplit.weights.tensor_types import dequantize

_CASES = ["prefill", "decode"]


def write_random(source: Path, target: Path, kind: str) -> Path:
    """Every matrix but the routers, each with the deviation of the one that it replaces."""
    rng, tensors = np.random.default_rng(0), {}
    for name, tensor in Checkpoint(source).tensors.items():
        if len(tensor.shape) > 1 and "ffn_gate_inp" not in name:
            sample = tensor.data[rng.integers(0, len(tensor.data), 64)]
            spread = float(dequantize(sample, tensor.type).std())
            tensors[name] = kind, random_blocks(rng, kind, tensor.shape, spread)
    return rewrite(source, target, tensors=tensors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="gives the shapes")
    parser.add_argument("--types", default=",".join(_kernels.tensor_types()))
    parser.add_argument("--rounds", type=int, default=5)
    add_peer_flags(parser)
    arguments = parser.parse_args()
    for kind in arguments.types.split(","):
        with tempfile.TemporaryDirectory() as folder:
            path = write_random(arguments.model, Path(folder) / f"{kind}.gguf", kind)
            rounds = take_turns(path, _CASES, arguments.rounds, arguments.peers)
        print(kind, *map(rounds.compare, _CASES), sep="\n", flush=True)


if __name__ == "__main__":
    main()
