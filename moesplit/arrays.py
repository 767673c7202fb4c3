"""Names for the array types that cross module boundaries."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float32]
Ints: TypeAlias = NDArray[np.int32]
Bytes: TypeAlias = bytes | bytearray | memoryview
Buffer: TypeAlias = Bytes | NDArray[Any]


def bytes_of(array: NDArray[Any]) -> memoryview:
    """A flat view of a contiguous array that is not empty."""
    return array.data.cast("B")
