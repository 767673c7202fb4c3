"""A device whose streams run their work as late as events allow, or else as early."""

import sys
from collections import deque
from functools import partial

import numpy as np
import torch

from attention_service.backends.torch.experts import PlainExpertOps


class LateEvent:
    def __init__(self, stream):
        self.stream = stream
        self.is_passed = False

    def synchronize(self):
        self.stream.device.on_synchronize()
        if self.stream.device.keeps_wait("synchronize"):
            self.force()
            self.stream.device.run_early_streams()

    def force(self):
        while not self.is_passed:
            self.stream.run_next()

    def elapsed_time(self, end):
        assert self.is_passed
        assert end.is_passed
        return 0.01


class LateStream:
    def __init__(self, device, is_early):
        self.device = device
        self.is_early = is_early
        self._queue = deque()  # of work, and of events to wait for

    def enqueue(self, work):
        self._queue.append(work)
        self.device.run_early_streams()

    def copy(self, pairs):
        def run(target, source):
            target.copy_(self.device.read_pinned(source))

        for pair in pairs:
            self.enqueue(partial(run, *pair))

    def upload(self, target, values):
        self.enqueue(partial(target.copy_, torch.from_numpy(values.copy())))

    def record(self):
        event = LateEvent(self)
        self.enqueue(partial(setattr, event, "is_passed", True))
        return event

    def wait(self, event):
        if self.device.keeps_wait("wait"):
            self.enqueue(event)

    @property
    def can_run(self):
        return bool(self._queue) and getattr(self._queue[0], "is_passed", True)

    def run_next(self):
        work = self._queue.popleft()
        if isinstance(work, LateEvent):
            work.force()
        else:
            work()


class LateDevice:
    """Its streams are numbered as they are made, from the compute stream on."""

    device = torch.device("cpu")

    def __init__(self, early=(), removed_wait=None, pins_keep_old_pages=False):
        """A pinned page that a node frees lives on with its old contents."""
        self.waits = set()  # the functions that have waited, and how
        self.on_synchronize = lambda: None
        self._early = early
        self._removed_wait = removed_wait
        self._pins_keep_old_pages = pins_keep_old_pages
        self._streams = []
        self._own = []
        self._pins = {}  # by address, the memory and what it held
        self._compute = self.new_stream()

    def compute_stream(self):
        return self._compute

    def new_stream(self):
        self._streams.append(LateStream(self, len(self._streams) in self._early))
        return self._streams[-1]

    def new_pinned(self, size):
        self._own.append(torch.zeros(size, dtype=torch.uint8))
        return self._own[-1]

    def pin(self, memory):
        assert memory.data_ptr() % 4096 == memory.nbytes % 4096 == 0
        start = memory.data_ptr()
        assert not any(
            start - len(x) < at < start + len(memory) for at, (x, _) in self._pins.items()
        )
        self._pins[start] = memory, memory.clone()

    def unpin(self, memory):
        del self._pins[memory.data_ptr()]

    @property
    def pinned_bytes(self):
        return sum(len(memory) for memory, _ in self._pins.values())

    def read_pinned(self, source):
        for memory, old in [*self._pins.values(), *((own, own) for own in self._own)]:
            start = source.data_ptr() - memory.data_ptr()
            if 0 <= start <= len(memory) - source.nbytes:
                old = old[start : start + source.nbytes].view(source.shape)
                return old if self._pins_keep_old_pages else source
        raise AssertionError("a copy reads memory that is not pinned")

    def keeps_wait(self, kind):
        wait = f"{sys._getframe(2).f_code.co_qualname} {kind}"
        self.waits.add(wait)
        return wait != self._removed_wait

    def run_early_streams(self):
        while runnable := [each for each in self._streams if each.is_early and each.can_run]:
            runnable[0].run_next()


class LateOps:
    """The plain ops, on the compute stream. `on_read` sees each stack when it is really read."""

    def __init__(self, device, on_read):
        self._stream = device.compute_stream()
        self._on_read = on_read
        self._plain = PlainExpertOps()
        self.start = self._plain.start

    def multiply(self, products, stack):
        self._stream.enqueue(partial(self._on_read, stack))
        self._stream.enqueue(partial(self._plain.multiply, products, stack))

    def total(self, products, node_sums):
        out = torch.full_like(products.hidden, torch.nan)
        self._stream.enqueue(lambda: out.copy_(self._plain.total(products, node_sums)))
        return out


class LateBackend:
    """As much of a backend as a runner needs, for a model that is only experts."""

    ops = None
    buckets = ()
    rehearsal_tokens = 0

    def __init__(self, device):
        self._stream = device.compute_stream()

    def load(self, batch, embedded, bucket):
        return None

    def to_host(self, name, *tensors):
        arrays = [torch.zeros_like(tensor) for tensor in tensors]
        for array, tensor in zip(arrays, tensors, strict=True):
            self._stream.enqueue(partial(array.copy_, tensor))
        return [array.numpy() for array in arrays]

    def from_host(self, like):
        return np.full(like.shape, np.nan, np.float32), None

    def wait(self):
        self._stream.record().force()
        self._stream.device.run_early_streams()

    def close(self):
        self.wait()
