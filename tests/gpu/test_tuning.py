"""The timing of tile sizes and its cache, with a stand-in for the GPU's timer."""

import json
import logging

import pytest
import torch

pytest.importorskip("triton")

from attention_service.backends.torch.panels import PanelMatrix
from attention_service.backends.torch.tiles import Tiles
from attention_service.backends.triton import tuning
from attention_service.backends.triton.kernels import matmul
from attention_service.backends.triton.tuning import time_on_gpu, tune
from benchmarks.gpu import matmul as gpu_matmul
from tests.support.gpu.launches import intercepted
from tests.support.models.backends import KERNEL_DEVICE, ON_GPU

META = torch.device("meta")
FASTEST = Tiles(rows=16, columns=1024, warps=4, stages=1)  # for one token, and not the default


class FakeGpu:
    def __init__(self, trial_s=0.1, gain=0.5):
        self.now, self.trials = 0.0, []
        self._trial_s, self._gain = trial_s, gain

    def time(self, matrices, tokens):
        self.now += self._trial_s
        self.trials.append((matrices[0].rows, tokens))
        return 1 - self._gain * (matrices[0].tiles[tokens] == FASTEST)

    def start(self, **options):
        """Two layers' output projections, a router, and a head."""
        shapes = [("Q4_K", 2048), ("Q4_K", 2048), ("F32", 128), ("Q6_K", 150_000)]
        matrices = [PanelMatrix.empty(kind, 1, rows, 4096, META) for kind, rows in shapes]
        tune(matrices, META, timer=self.time, clock=lambda: self.now, **options)
        return matrices


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MOESPLIT_CACHE", str(tmp_path))
    return tmp_path / "tiles"


def launched_tiles(matrix):
    launches = []
    with intercepted(lambda kernel, grid, args, options: launches.append(options)):
        matmul.project(torch.empty(1, matrix.columns, device=META), [matrix])
    return Tiles(*(launches[0][name] for name in ("ROWS", "STEP", "num_warps", "num_stages")))


def test_the_fastest_tiles_are_launched_and_progress_is_logged(caplog):
    with caplog.at_level(logging.INFO):
        first, second, router, _ = FakeGpu().start()

    assert launched_tiles(first) == launched_tiles(second) == FASTEST
    assert list(first.tiles) == [1, 2, 4, 16, 64]
    assert list(router.tiles) == [1, 2, 4]
    assert "timed 13 of 13" in caplog.text


def test_a_gain_within_the_noise_keeps_the_default():
    matrix = FakeGpu(gain=0.01).start()[0]

    assert launched_tiles(matrix) == matmul.untuned_tiles(matrix, 1, 1) != FASTEST


def test_a_second_start_times_nothing(cache):
    timed, again = FakeGpu().start(), FakeGpu()

    cached = again.start()

    assert again.trials == []
    assert [matrix.tiles for matrix in cached] == [matrix.tiles for matrix in timed]
    assert [path.suffix for path in cache.iterdir()] == [".json"]


@pytest.mark.parametrize("trial_s", [4, 13])
def test_each_start_keeps_the_deadline_and_goes_on_from_the_last(trial_s):
    starts = [FakeGpu(trial_s) for _ in range(14)]

    first, *_, last = [gpu.start() for gpu in starts]

    assert max(gpu.now for gpu in starts) <= 120
    assert starts[0].trials[0] == (150_000, 1)
    assert first[3].tiles[1] == FASTEST
    assert 64 not in first[0].tiles
    assert 64 in last[0].tiles
    assert starts[-1].trials == []


def test_without_a_budget_only_the_cache_is_used():
    hurried = FakeGpu()

    before = hurried.start(budget_s=0)
    FakeGpu().start()
    after = hurried.start(budget_s=0)

    assert hurried.trials == []
    assert before[0].tiles == {}
    assert after[0].tiles[1] == FASTEST


def test_another_version_is_timed_anew_and_keeps_the_others_file(cache, monkeypatch):
    FakeGpu().start()
    monkeypatch.setattr(tuning.triton, "__version__", "0.1")
    gpu = FakeGpu()

    gpu.start()

    assert gpu.trials
    assert len(list(cache.iterdir())) == 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:100],
        lambda text: "[]",
        lambda text: text.replace('"version": 1', '"version": 2'),
        lambda text: text.replace('"warps"', '"wraps"'),
        lambda text: json.dumps(json.loads(text) | {"tiles": 3}),
    ],
)
def test_a_damaged_cache_costs_a_log_line_and_is_replaced(damage, cache, caplog):
    FakeGpu().start()
    [path] = cache.iterdir()
    whole = path.read_text()
    path.write_text(damage(whole))

    matrices = FakeGpu().start()

    assert matrices[0].tiles[1] == FASTEST
    assert caplog.text.count("ignoring the tile sizes") == 1
    assert path.read_text() == whole


@pytest.mark.parametrize("rows", ["17", '"16"', "16.0", "[]"])
def test_only_a_candidate_is_taken_from_the_cache(rows, cache):
    FakeGpu().start()
    [path] = cache.iterdir()
    path.write_text(path.read_text().replace('"rows": 16', f'"rows": {rows}'))

    matrices = FakeGpu().start()

    assert repr(matrices[0].tiles[1]) == repr(FASTEST)


def test_a_cache_that_cannot_be_written_costs_a_log_line(cache, caplog):
    cache.write_text("a file, where the folder should be")

    matrices = FakeGpu().start()

    assert matrices[0].tiles[1] == FASTEST
    assert "set MOESPLIT_CACHE" in caplog.text


def test_tiles_that_fail_are_passed_over(caplog):
    class Failing(FakeGpu):
        def time(self, matrices, tokens):
            if tokens == 64 or matrices[0].tiles[tokens] == FASTEST:
                raise torch.OutOfMemoryError("out of memory")
            return super().time(matrices, tokens)

    matrix = Failing().start()[0]

    assert matrix.tiles[1] != FASTEST
    assert list(matrix.tiles) == [1, 2, 4, 16]
    assert "cannot time Q4_K 1x2048x4096 tokens=64" in caplog.text


def test_without_a_gpu_nothing_is_timed(cache):
    matrix = PanelMatrix.empty("Q8_0", 1, 32, 32, torch.device("cpu"))

    tune([matrix], torch.device("cpu"))

    assert matrix.tiles == {}
    assert not cache.exists()


@pytest.mark.kernels
@pytest.mark.skipif(not ON_GPU, reason="needs `make test-gpu`")
def test_the_gpus_timer_is_not_flattered_by_its_cache():
    from triton.testing import get_dram_gbps

    matrix = PanelMatrix.empty("BF16", 1, 4096, 4096, KERNEL_DEVICE)  # fits a large L2 cache
    matrix.panels.zero_()

    gb_s = matrix.panels.nbytes / time_on_gpu([matrix], 1) / 1e9

    assert 0.05 < gb_s / get_dram_gbps() < 1


@pytest.mark.kernels
def test_the_benchmark_gives_the_share_of_bandwidth_and_notices_a_wrong_product(
    capsys, monkeypatch
):
    def report():
        cases = [gpu_matmul.Case("F16", 64, 250, 1, copies=2)]  # 32,000 bytes each
        return gpu_matmul.report(cases, KERNEL_DEVICE, lambda *_: 2e-6, peak_gb_s=40, seconds=60)

    assert report()
    assert "|1.0|32|80%|" in capsys.readouterr().out

    monkeypatch.setattr(gpu_matmul, "project", lambda *args: [-matmul.project(*args)[0]])
    assert not report()
