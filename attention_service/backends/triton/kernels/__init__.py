"""The Triton kernels, each beside the function that launches it.

Their tile sizes are fixed, and fit the 99 KB of shared memory that consumer GPUs have. An integer
that differs from step to step is never specialised on, so nothing is compiled while serving.
"""

import os

# Triton 3.9 warns unless this is set, and 3.10 stops fusing multiplications with additions.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
