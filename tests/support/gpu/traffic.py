"""Watches the memory that kernels touch in Triton's interpreter."""

from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np


class Traffic:
    def __init__(self):
        self.loaded, self.stored = [], []  # arrays of addresses

    @property
    def values(self):
        return sum(map(len, self.loaded + self.stored))

    def reads_of(self, tensor):
        """How many of its values were loaded once, twice, and so on."""
        addresses, first = np.concatenate(self.loaded), tensor.data_ptr()
        inside = addresses[(addresses >= first) & (addresses < first + tensor.nbytes)]
        return Counter(np.unique(inside, return_counts=True)[1].tolist())


@contextmanager
def watched_traffic():
    from triton.runtime.interpreter import InterpreterBuilder as Builder

    traffic, load, store = Traffic(), Builder.create_masked_load, Builder.create_masked_store

    def touched(pointers, mask):
        return pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]

    def watched_load(builder, pointers, mask, *rest):
        traffic.loaded.append(touched(pointers, mask))
        return load(builder, pointers, mask, *rest)

    def watched_store(builder, pointers, value, mask, *rest):
        traffic.stored.append(touched(pointers, mask))
        return store(builder, pointers, value, mask, *rest)

    with patch.multiple(
        Builder, create_masked_load=watched_load, create_masked_store=watched_store
    ):
        yield traffic
