from contextlib import contextmanager
from importlib.util import find_spec
from unittest.mock import patch


@contextmanager
def intercepted(instead):
    """Calls instead(kernel, grid, args, options) in place of launching a Triton kernel."""
    if find_spec("triton") is None:
        yield
        return

    def launcher(kernel, grid):
        return lambda *args, **options: instead(kernel, grid, args, options)

    with patch("triton.runtime.jit.KernelInterface.__getitem__", launcher):
        yield
