"""Triton kernels in place of the hot torch ops, and the tuning of their tiles."""
