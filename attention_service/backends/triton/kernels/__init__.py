"""The Triton kernels, each beside the function that launches it.

Their tile sizes are fixed, and fit the 99 KB of shared memory that consumer GPUs have. An integer
that differs from step to step is never specialised on, so nothing is compiled while serving.
"""
