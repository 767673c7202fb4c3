import pytest


def long(*values):
    """A case that only `make test-full` runs."""
    return pytest.param(*values, marks=pytest.mark.full)


def mostly_long(cases, *quick):
    """Only the quick ones run in `make test`."""
    return [case if case in quick else long(case) for case in cases]
