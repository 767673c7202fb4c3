"""CUDA graphs in the native loop, against a stand-in for the driver."""

import ctypes
import ctypes.util
import gc
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest

from attention_service.backends.base import CaptureError
from attention_service.backends.torch import cuda_graphs
from attention_service.batch import Chunk, Limits, StepBatch
from moesplit._kernels import CudaSegment, CudaStream
from tests.support.gpu.recording import RecordingCapture
from tests.support.models.backends import LocalExperts, make_runner
from tests.support.models.families import LAYERS

CONTEXT, STREAM = 0xC0, 0x57
LIMITS = Limits(pages=4, step_tokens=8, sequences=1)
BATCH = StepBatch.pack([Chunk([5], 0, [0], 1)])


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path, source = tmp_path_factory.mktemp("driver") / "libcuda.so", "native/cuda_driver.cpp"
    compiler = os.environ.get("CXX", "c++")
    subprocess.check_call(
        [compiler, "-shared", "-fPIC", Path(__file__).parents[1] / source, "-o", path]
    )
    return str(path)


@pytest.fixture
def driver(library):
    driver = ctypes.CDLL(library)
    driver.take_calls.restype = ctypes.c_char_p
    driver.cuCtxSetCurrent(ctypes.c_void_p(CONTEXT))
    driver.take_calls()
    return driver


class DriverCapture:
    """Hands each recorded segment to the driver as a graph."""

    def __init__(self, stream):
        self._stream, self._graphs = stream, []

    @contextmanager
    def __call__(self, warm_up):
        with RecordingCapture()(warm_up) as cut:
            yield lambda: self._segment(cut())

    def _segment(self, replay):
        if replay is None:
            return None
        self._graphs.append(ctypes.CFUNCTYPE(None)(replay))
        return CudaSegment(self._stream, ctypes.cast(self._graphs[-1], ctypes.c_void_p).value)


def runner_on(stream, path):
    return make_runner(path, LocalExperts(path), "torch", LIMITS, capture=DriverCapture(stream))


# A shared expert is launched after the send, and not waited for until the next one.
@pytest.mark.parametrize(("family", "layer"), [("qwen3moe", b"LW"), ("qwen2moe", b"LWL")])
def test_a_layer_waits_once_and_only_before_its_exchange(
    family, layer, driver, library, tiny_model
):
    path = tiny_model(family).gguf
    runner = runner_on(CudaStream(library, STREAM), path)
    expected = make_runner(path, LocalExperts(path), "torch", LIMITS).step(BATCH)

    logits = runner.step(BATCH)

    assert driver.take_calls() == layer * LAYERS + b"LW"
    np.testing.assert_allclose(logits, expected, atol=1e-5)


def test_another_thread_enters_the_context_once(driver, library, tiny):
    runner = runner_on(CudaStream(library, STREAM), tiny.gguf)

    with ThreadPoolExecutor(1) as other:
        other.submit(runner.step, BATCH).result()

    assert driver.take_calls() == b"C" + b"LW" * (LAYERS + 1)


@pytest.mark.parametrize(
    ("result", "kind", "message"),
    [
        (2, MemoryError, None),
        (700, RuntimeError, r"cuGraphLaunch failed: CUDA_ERROR_ILLEGAL_ADDRESS \(700\)"),
        (12345, RuntimeError, r"cuGraphLaunch failed: error \(12345\)"),
    ],
)
def test_a_failed_launch_ends_its_step_and_no_other(result, kind, message, driver, library, tiny):
    runner = runner_on(CudaStream(library, STREAM), tiny.gguf)
    expected = runner.step(BATCH).copy()
    driver.fail_next(result)

    with pytest.raises(kind, match=message):
        runner.step(BATCH)

    np.testing.assert_array_equal(runner.step(BATCH), expected)


@pytest.mark.parametrize("fails", [False, True])
def test_no_garbage_is_collected_while_a_graph_is_captured(fails, driver, library, monkeypatch):
    cuda, collecting = MagicMock(), []
    cuda.current_stream().cuda_stream = STREAM
    cuda.stream = nullcontext
    cuda.CUDAGraph = lambda: SimpleNamespace(
        capture_begin=lambda _: collecting.append(gc.isenabled()),
        capture_end=lambda: collecting.append(gc.isenabled()),
        raw_cuda_graph_exec=lambda: 1,
    )
    monkeypatch.setattr(cuda_graphs, "torch", SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(cuda_graphs, "_DRIVER", library)
    outcome = pytest.raises(CaptureError, match="forbidden") if fails else nullcontext()

    with outcome, cuda_graphs.CudaCapture("cuda:0")(lambda: None) as cut:
        assert isinstance(cut(), CudaSegment)
        if fails:
            raise RuntimeError("forbidden in a capture")

    assert collecting == [False] * 4
    assert gc.isenabled()


def test_a_capture_that_fails_to_end_is_not_ended_again(driver, library, monkeypatch):
    cuda = MagicMock(stream=nullcontext)
    cuda.current_stream().cuda_stream = STREAM
    cuda.CUDAGraph().capture_end.side_effect = RuntimeError("out of memory")
    monkeypatch.setattr(cuda_graphs, "torch", SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(cuda_graphs, "_DRIVER", library)

    with (
        pytest.raises(CaptureError, match="out of memory"),
        cuda_graphs.CudaCapture("cuda:0")(lambda: None) as cut,
    ):
        cut()

    assert cuda.CUDAGraph().capture_end.call_count == 1


def test_the_stream_reaches_the_driver_as_it_was_given(driver, library):
    with pytest.raises(RuntimeError, match="cuStreamSynchronize failed: CUDA_ERROR_INVALID_HANDLE"):
        CudaSegment(CudaStream(library, STREAM + 1), 0).wait()


def test_a_missing_driver_function_or_context_is_named(driver, library):
    with pytest.raises(RuntimeError, match=r"cannot load the CUDA driver: .*libabsent"):
        CudaStream("libabsent.so", STREAM)
    with pytest.raises(RuntimeError, match="the CUDA driver lacks cuGetErrorName"):
        CudaStream(ctypes.util.find_library("m"), STREAM)
    driver.cuCtxSetCurrent(None)
    with pytest.raises(RuntimeError, match="no CUDA context"):
        CudaStream(library, STREAM)
