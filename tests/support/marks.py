import pytest


def long(*values):
    """A case that only `make test-full` runs."""
    return pytest.param(*values, marks=pytest.mark.full)
