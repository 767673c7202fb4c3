"""Times prefill and decode with experts on a GPU of limited memory, and with the nodes alone."""

import argparse
import gc
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median
from unittest.mock import patch

import numpy as np
import torch

from attention_service.backends.device_experts.streams import transfers_for
from attention_service.backends.torch.backend import TorchBackend
from attention_service.backends.torch.ops import LoadedRouter
from attention_service.backends.torch_device import TorchDevice
from attention_service.batch import Chunk, Limits, StepBatch
from attention_service.fleet.fleet import Fleet
from attention_service.memory.expert_memory import ExpertSizes
from attention_service.models import check_model
from attention_service.ops import RouterSpec
from attention_service.runner.fitting import fit
from attention_service.runner.loading import ExpertsWanted, LoadedModel, load
from benchmarks.expert_cache.policies import least_recently_used
from benchmarks.support.services import one_node
from moesplit._kernels import PAGE_TOKENS
from moesplit.arrays import Ints
from moesplit.config.groups import CacheConfig
from moesplit.config.parse import size_or_auto
from moesplit.sizes import parse_size, show_size
from moesplit.weights.checkpoint import Checkpoint

_PREFILL_TARGET, _DECODE_TARGET = 1.3, 1.5
_SPREAD, _HALF_LIFE = 1.3, 100  # of the imitated routing
_PINNING_WAIT_S = 30
_COPIED_BYTES = 256 << 20


def imitated_routing(tokens: int, sizes: ExpertSizes, top_k: int) -> Ints:
    """[tokens, layers, top_k]. An expert's popularity is half fixed, and half drifts."""
    rng = np.random.default_rng(0)
    shape = len(sizes.by_layer), sizes.experts
    fixed, drifting = rng.standard_normal((2, *shape))
    kept = 0.5 ** (1 / _HALF_LIFE)
    choices = []
    for _ in range(tokens):
        drifting = kept * drifting + (1 - kept**2) ** 0.5 * rng.standard_normal(shape)
        scores = _SPREAD * (fixed + drifting) + rng.gumbel(size=shape)
        choices.append(np.argsort(-scores)[:, :top_k])
    return np.array(choices, np.int32)


class _SteeredDevice(TorchDevice):
    """Every router gets a bias for its choice, through which the benchmark can make that."""

    def __init__(self, name: str, memory: int, sizes: ExpertSizes) -> None:
        super().__init__(name, None)
        self._memory = memory
        self._biases = torch.zeros(len(sizes.by_layer), sizes.experts, device=name)

    def free_bytes(self) -> int | None:
        free = super().free_bytes()
        return free and min(free, self._memory)

    def start(self, limits: Limits, hidden_size: int) -> TorchBackend:
        backend = super().start(limits, hidden_size)
        del backend.buckets[:-1]  # only single tokens are timed
        biases = iter(self._biases)

        def load_router(spec: RouterSpec) -> LoadedRouter:
            return spec, next(biases), None

        patch.object(backend.ops, "load_router", load_router).start()
        return backend

    def steer(self, choices: Ints) -> None:
        biases = np.zeros(self._biases.shape, np.float32)
        np.put_along_axis(biases, choices, 2, 1)  # beyond any score
        self._biases.copy_(torch.from_numpy(biases))


@dataclass(frozen=True, slots=True)
class _Times:
    prefill_s: float
    token_s: float
    uncached_bytes: int


def _seconds(action: Callable[[], object]) -> float:
    started_at = time.perf_counter()
    action()
    return time.perf_counter() - started_at


def _copy_rate(device: torch.device) -> float:
    """From pinned memory, in bytes a second."""
    transfers = transfers_for(device)
    source = transfers.new_pinned(_COPIED_BYTES).zero_()
    target = torch.empty_like(source, device=device)
    stream = transfers.new_stream()

    def copy() -> None:
        stream.copy([(target, source)])
        stream.record().synchronize()

    return _COPIED_BYTES / median(_seconds(copy) for _ in range(5))


def _time_prefill(loaded: LoadedModel, limits: Limits, tokens: int) -> float:
    ids = np.random.default_rng(0).integers(1000, size=tokens).tolist()
    pages = range(-(-tokens // PAGE_TOKENS))

    def prefill() -> None:
        for start in range(0, tokens, limits.step_tokens):
            part = ids[start : start + limits.step_tokens]
            loaded.runner.step(StepBatch.pack([Chunk(part, start, pages, 1)]))

    if not loaded.experts:
        return _seconds(prefill)
    prefill()  # which measures the rates
    before = loaded.experts_status().streamed_bytes
    seconds = median(_seconds(prefill) for _ in range(3))
    streamed = (loaded.experts_status().streamed_bytes - before) / 3
    print(f"  a prompt streams {show_size(streamed)}")
    return seconds


def _time_decode(loaded: LoadedModel, device: _SteeredDevice, routing: Ints) -> float:
    """The first half of the tokens lets the cache find the text."""

    def decode(positions: range) -> None:
        for position in positions:
            device.steer(routing[position])
            pages = range(position // PAGE_TOKENS + 1)
            loaded.runner.step(StepBatch.pack([Chunk([1], position, pages, 1)]))

    half = len(routing) // 2
    decode(range(half if loaded.experts else 1))
    before = loaded.experts_status()
    timed = range(half, len(routing))
    seconds = _seconds(partial(decode, timed)) / len(timed)
    if loaded.experts:
        after = loaded.experts_status()
        hit_rate = (after.hits - before.hits) / routing[half:].size
        print(f"  {hit_rate:.0%} hits, and {(after.fills - before.fills) / half:.1f} fills a token")
    return seconds


def _time(
    checkpoint: Checkpoint,
    fleet: Fleet,
    device: _SteeredDevice,
    flags: CacheConfig,
    prompt: int,
    routing: Ints,
) -> _Times:
    print(f"With --device-experts {flags.device_experts}:")
    sizes = fit(checkpoint, check_model(checkpoint), device, flags, beside_nodes=True)
    wanted = ExpertsWanted(sizes.experts, fleet) if sizes.experts else None
    loaded = load(checkpoint, device, sizes.limits, fleet, experts=wanted)
    with closing(loaded.runner):
        if flags.device_experts and not loaded.experts:
            raise SystemExit(f"the device has no experts: {loaded.experts_problem or 'no room'}")
        deadline = time.monotonic() + _PINNING_WAIT_S * bool(wanted and loaded.needs_nodes)
        while loaded.experts_status().pinned < 1 and time.monotonic() < deadline:
            time.sleep(0.1)
        status = loaded.experts_status()
        print(
            f"  steps of {sizes.limits.step_tokens} tokens, a context of {sizes.limits.context}, "
            f"a cache of {show_size(status.cache_bytes)}, {status.pinned:.0%} pinned"
        )
        prefill_s = _time_prefill(loaded, sizes.limits, prompt)
        token_s = _time_decode(loaded, device, routing)
    print(f"  prefill {prompt / prefill_s:.0f} tokens/s, decode {1 / token_s:.1f} tokens/s")
    return _Times(prefill_s, token_s, ExpertSizes.of(checkpoint).total_bytes - status.cache_bytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="from benchmarks.models.qwen")
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    parser.add_argument("--device-memory", type=parse_size, default="12G")
    parser.add_argument("--device-experts", type=size_or_auto, default="auto")
    parser.add_argument("--prompt", type=int, default=4096, help="its tokens")
    parser.add_argument("--tokens", type=int, default=400, help="generated, and half of them timed")
    arguments = parser.parse_args()
    target = arguments.device
    if target.type == "cuda":
        target = torch.device("cuda", target.index or 0)
        total = torch.cuda.get_device_properties(target).total_memory
        torch.cuda.set_per_process_memory_fraction(
            min(1.0, arguments.device_memory / total), target
        )
    checkpoint = Checkpoint.open_supported(arguments.model)
    sizes = ExpertSizes.of(checkpoint)
    routing = imitated_routing(arguments.tokens, sizes, checkpoint.size("expert_used_count"))
    replay = list(least_recently_used(routing, sizes, int(0.4 * sizes.total_bytes)))
    lru_hits = np.mean([hits for hits, _ in replay[len(replay) // 2 :]])
    print(
        "The prompt is random tokens, routed by the random weights. Generated tokens are steered "
        f"by a popularity that drifts, of which an LRU cache of 40% would hit {lru_hits:.0%}."
    )
    rate = _copy_rate(target)

    flags = CacheConfig(device_experts=arguments.device_experts)
    times = []
    with one_node(checkpoint) as fleet:
        for each in (replace(flags, device_experts=0), flags):
            gc.collect()
            torch.cuda.empty_cache()
            device = _SteeredDevice(str(target), arguments.device_memory, sizes)
            times.append(_time(checkpoint, fleet, device, each, arguments.prompt, routing))
            patch.stopall()
    alone, ours = times
    copies_s = ours.uncached_bytes / rate
    if copies_s:
        print(
            f"Prefill takes {ours.prefill_s / copies_s:.2f} times the {copies_s:.2f} s of copying "
            f"the uncached experts at {rate / 1e9:.1f} GB/s; the target is {_PREFILL_TARGET}."
        )
    speed_up = alone.token_s / ours.token_s
    print(f"Decode is {speed_up:.2f} times as fast; the target is {_DECODE_TARGET}.")


if __name__ == "__main__":
    main()
