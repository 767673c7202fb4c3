"""An expert layer's speed against the tokens for each expert, under the machine's roofline."""

import argparse
from importlib import import_module
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.models.random_blocks import random_blocks
from benchmarks.support.stored_layers import stored_layer
from moesplit import _kernels
from moesplit.bench.roofline import Roofline
from moesplit.host.cpu import Cpu
from moesplit.wire.exchange import F32

# Granite's experts. Enough layers take turns that the weights always come from memory.
_EXPERTS, _TOP_K, _HIDDEN, _WIDTH, _LAYERS = 32, 8, 1024, 512, 24
_OPS = 2 * 3 * _HIDDEN * _WIDTH  # for one token in one expert
_TOKENS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128)


class Layers:
    def __init__(self, cpu: Cpu, kind: str) -> None:
        self._rng = np.random.default_rng(0)
        shapes = [(_EXPERTS, _WIDTH, _HIDDEN)] * 2 + [(_EXPERTS, _HIDDEN, _WIDTH)]
        data = [random_blocks(self._rng, kind, shape, 0.02) for shape in shapes]
        self.expert_bytes = sum(part.nbytes for part in data) / _EXPERTS
        layers = {index: stored_layer(cpu, [kind] * 3, data) for index in range(_LAYERS)}
        for layer in layers.values():
            layer.load(range(_EXPERTS))
        self._experts = _kernels.Experts(cpu.native, layers)

    def ops_per_s(self, per_expert: int) -> float:
        ids = np.tile(np.arange(_EXPERTS, dtype=np.int32), per_expert).reshape(-1, _TOP_K)
        hidden = self._rng.standard_normal((len(ids), _HIDDEN), np.float32)
        weights, sums = np.ones(ids.shape, np.float32), np.zeros_like(hidden)
        run = self._experts.run
        taken_ns = sum(
            run(sums, i, _TOP_K, ids, weights, hidden, F32, F32, 0, 1) for i in range(_LAYERS)
        )
        return _LAYERS * ids.size * _OPS / taken_ns * 1e9


def plot(
    path: Path, kind: str, speeds: list[float], roofline: Roofline, expert_bytes: float
) -> None:
    pyplot = import_module("matplotlib.pyplot")
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(7, 4), layout="constrained")
    memory = [count * _OPS / expert_bytes * roofline.bytes_per_s / 1e9 for count in _TOKENS]
    peak = roofline.ops_per_s / 1e9
    axes.plot(
        _TOKENS, memory, "--", color="gray", label=f"memory, {roofline.bytes_per_s / 1e9:.0f} GB/s"
    )
    axes.axhline(peak, linestyle=":", color="gray", label=f"int8 peak, {peak:.0f} GOP/s")
    axes.plot(_TOKENS, [speed / 1e9 for speed in speeds], "o-", label=f"expert layer, {kind}")
    axes.set(xscale="log", xlabel="tokens per expert", ylabel="GOP/s", ylim=(0, 1.1 * peak))
    axes.set_xticks(_TOKENS, map(str, _TOKENS))
    axes.minorticks_off()
    axes.legend(loc="lower right")
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--type", default="Q4_K")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--plot", type=Path, help="a file to draw in; needs matplotlib")
    arguments = parser.parse_args()
    cpu = Cpu.start()
    cpu.adopt_thread()
    layers, probes, rounds = Layers(cpu, arguments.type), [], []
    for _ in range(arguments.rounds):
        probes.append(Roofline.measure(cpu))
        rounds.append([layers.ops_per_s(count) for count in _TOKENS])

    roofline, speeds = Roofline.median(probes), [median(each) for each in zip(*rounds, strict=True)]
    print(f"{arguments.type}, {cpu}: {roofline}")
    print("tokens", *(f"{count:5}" for count in _TOKENS))
    print("GOP/s ", *(f"{speed / 1e9:5.0f}" for speed in speeds))
    reads = [s / (n * _OPS) * layers.expert_bytes for s, n in zip(speeds, _TOKENS, strict=True)]
    print("GB/s  ", *(f"{speed / 1e9:5.1f}" for speed in reads))
    if arguments.plot:
        plot(arguments.plot, arguments.type, speeds, roofline, layers.expert_bytes)


if __name__ == "__main__":
    main()
