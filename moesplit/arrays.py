"""Names for the array types that cross module boundaries."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float32]
Ints: TypeAlias = NDArray[np.int32]
Buffer: TypeAlias = bytes | bytearray | memoryview | NDArray[Any]
