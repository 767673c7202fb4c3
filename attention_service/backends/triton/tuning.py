"""Times the matmul kernels' tile sizes on this GPU, at the shapes of the loaded model."""

import hashlib
import inspect
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch
import triton
from triton.testing import do_bench

from attention_service.backends.torch.cuda_graphs import collector_paused
from attention_service.backends.torch.panels import PanelMatrix
from attention_service.backends.torch.tiles import (
    TOKEN_CLASSES,
    Tiles,
    candidate_tiles,
    token_class,
)
from attention_service.backends.triton.kernels import matmul, panel_decoding, panel_products
from attention_service.backends.triton.tile_cache import TileCache

log = logging.getLogger(__name__)

# Gives the seconds that the products of these matrices with so many tokens take together.
Timer: TypeAlias = Callable[[list[PanelMatrix], int], float]

_LEAST_RESERVE_S = 10.0  # a compilation cannot be stopped, so none starts this near the deadline
_LEAST_GAIN = 0.02  # a smaller one may be noise
_TIMED_MATRICES = 8  # of one shape, in one graph


@dataclass(frozen=True, slots=True)
class _TuningCase:
    """All matrices of one type and shape, at one class of tokens."""

    matrices: list[PanelMatrix]
    tokens: int

    @property
    def name(self) -> str:
        first = self.matrices[0]
        return f"{first.type} {first.count}x{first.rows}x{first.columns} tokens={self.tokens}"

    def candidates(self) -> list[Tiles]:
        """The default comes first."""
        first = self.matrices[0]
        default = matmul.untuned_tiles(first, first.count, self.tokens)
        others = candidate_tiles(first.layout, first.columns, self.tokens)
        return list(dict.fromkeys([default, *others]))

    def use(self, tiles: Tiles) -> None:
        for matrix in self.matrices:
            matrix.tiles[self.tokens] = tiles


class _Deadline:
    def __init__(self, seconds: float, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._asked_at = clock()
        self._ends_at = self._asked_at + seconds
        self._reserve_s = _LEAST_RESERVE_S

    def allows_trial(self) -> bool:
        """Whether one would still end in time if it took twice as long as any so far."""
        now = self._clock()
        self._reserve_s = max(self._reserve_s, 2 * (now - self._asked_at))
        self._asked_at = now
        return now + self._reserve_s <= self._ends_at


def time_on_gpu(matrices: list[PanelMatrix], tokens: int) -> float:
    """As in a step, the launches come from a graph, and no weight is in the L2 cache."""
    first = matrices[0]
    x = torch.randn(tokens, first.count * first.columns, device=first.panels.device)
    matmul.project(x, [first])  # compiles, which a capture forbids
    graph = torch.cuda.CUDAGraph()
    with collector_paused(), torch.cuda.graph(graph, capture_error_mode="thread_local"):
        for matrix in matrices:
            matmul.project(x, [matrix])
    # This overwrites 256 MB before each run.
    return float(do_bench(graph.replay, warmup=2, rep=20, return_mode="median")) / 1000


def tune(
    matrices: Iterable[PanelMatrix],
    device: torch.device,
    budget_s: float = 120.0,
    timer: Timer | None = None,
    clock: Callable[[], float] = time.monotonic,
) -> None:
    """Gives the matrices their fastest tiles, from the cache or by timing them within the budget.

    Call it before any step is captured. Without a GPU or a timer, it does nothing.
    """
    if timer is None and device.type != "cuda":
        return
    deadline = _Deadline(budget_s, clock)
    cache = TileCache(_identity(device))
    known = cache.read()
    untimed = []
    for case in _cases(matrices):
        # Anything but a candidate is damage, and might not even compile.
        cached = [tiles for tiles in case.candidates() if tiles == known.get(case.name)]
        if cached:
            case.use(cached[0])
        else:
            untimed.append(case)
    if not untimed:
        return

    log.info("timing tile sizes for %d cases, for at most %.0f s", len(untimed), budget_s)
    timed = _time_cases(untimed, timer or time_on_gpu, deadline)
    if len(timed) < len(untimed):
        log.info("%d cases keep default tiles until a later start", len(untimed) - len(timed))
    if timed:
        cache.write(known | timed)
    if device.type == "cuda":
        torch.cuda.empty_cache()


def _identity(device: torch.device) -> dict[str, str]:
    source = "".join(map(inspect.getsource, (panel_decoding, panel_products)))
    return {
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "torch": str(torch.__version__),
        "triton": triton.__version__,
        "kernels": hashlib.sha256(source.encode()).hexdigest()[:16],
    }


def _cases(matrices: Iterable[PanelMatrix]) -> list[_TuningCase]:
    """What matters most comes first: the fewest tokens, and then the most bytes in a step."""
    by_shape = defaultdict(list)
    for matrix in matrices:
        by_shape[matrix.type, matrix.count, matrix.rows, matrix.columns].append(matrix)
    groups = sorted(by_shape.values(), key=lambda group: -len(group) * group[0].panels.nbytes)
    return [
        _TuningCase(group, tokens)
        for tokens in TOKEN_CLASSES
        for group in groups
        if token_class(group[0].layout, tokens) == tokens
    ]


def _time_cases(cases: list[_TuningCase], timer: Timer, deadline: _Deadline) -> dict[str, Tiles]:
    timed: dict[str, Tiles] = {}
    for number, case in enumerate(cases, 1):
        seconds = _time_candidates(case, timer, deadline)
        if seconds is None:
            break
        if not seconds:
            continue
        best = min(seconds, key=seconds.__getitem__)
        default = case.candidates()[0]
        if default in seconds and seconds[best] > (1 - _LEAST_GAIN) * seconds[default]:
            best = default
        case.use(best)
        timed[case.name] = best
        log.info("timed %d of %d: %s, %.1f µs", number, len(cases), case.name, seconds[best] * 1e6)
    return timed


def _time_candidates(
    case: _TuningCase, timer: Timer, deadline: _Deadline
) -> dict[Tiles, float] | None:
    """The seconds of one product, for each candidate that runs. None if time ran out."""
    seconds = {}
    for tiles in case.candidates():
        if not deadline.allows_trial():
            return None
        trial = [
            replace(matrix, tiles={case.tokens: tiles})
            for matrix in case.matrices[:_TIMED_MATRICES]
        ]
        try:
            seconds[tiles] = timer(trial, case.tokens) / len(trial)
        except Exception as error:  # the compiler, the driver and the allocator each have their own
            log.warning("cannot time %s with %s: %.200r", case.name, tiles, error)
    return seconds
