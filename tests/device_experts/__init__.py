"""Experts on the attention service's device: the cache, streaming, and shared memory."""
