"""A capture for torch's CPU tensors that is as strict as a CUDA graph.

Replay repeats the recorded aten calls on the same memory with the same Python values. As on a GPU,
capturing computes nothing: whatever an op wrote is spoiled or put back when the capture ends.
"""

import sys
from contextlib import contextmanager
from functools import partial

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.gpu.launches import intercepted


class HostRead(AssertionError):
    pass


class _NoHostReads(TorchFunctionMode):
    """These two never reach the dispatcher. A buffer on the host may be viewed as an array."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.tolist or (
            function is torch.Tensor.numpy and not _in_backend()
        ):
            raise HostRead(function.__name__)
        return function(*args, **(kwargs or {}))


def _in_backend():
    return sys._getframe(2).f_code.co_qualname.startswith(
        ("TorchBackend.to_host", "TorchBackend.from_host")
    )


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.results, self.overwritten = [], [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        if reads & set(function.tags):
            raise HostRead(str(function))
        if function._schema.is_mutable:
            self.overwritten.append((args[0], args[0].clone()))
        result = function(*args, **kwargs)
        inputs = {t.untyped_storage().data_ptr() for t in _tensors((args, kwargs))}
        fresh = [t.untyped_storage().data_ptr() not in inputs for t in _tensors(result)]
        if function._schema.is_mutable or any(fresh):  # a view needs no replay
            outputs = [t if new else None for t, new in zip(_tensors(result), fresh, strict=True)]
            self.calls.append((function, args, kwargs, outputs))
            self.results += [t for t in outputs if t is not None]
        return result

    def launch(self, kernel, grid, args, options):
        self.calls.append((partial(kernel.run, grid=grid, warmup=False), args, options, []))

    def cut(self):
        calls, self.calls = self.calls, []
        return partial(_replay, calls) if calls else None


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _replay(calls):
    for function, args, kwargs, outputs in calls:
        for static, value in zip(outputs, _tensors(function(*args, **kwargs)), strict=True):
            if static is not None:
                static.copy_(value)


class RecordingCapture:
    captures = 0

    @contextmanager
    def __call__(self, warm_up):
        warm_up()
        self.captures += 1
        with _NoHostReads(), _Recorder() as recorder, intercepted(recorder.launch):
            yield recorder.cut
        for tensor, before in reversed(recorder.overwritten):
            tensor.copy_(before)
        for tensor in recorder.results:
            tensor.fill_(torch.nan if tensor.is_floating_point() else 0)
