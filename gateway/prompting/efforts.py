"""Gives a template a reasoning effort that it knows."""

from collections.abc import Callable

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def nearest_effort(wanted: str, is_known: Callable[[str], bool]) -> str | None:
    """Of two that are as near, the higher. None leaves the template to its default."""
    if is_known(wanted):
        return wanted
    if wanted.lower() not in _EFFORTS:
        return None
    rank = _EFFORTS.index(wanted.lower())
    ranks = sorted(range(len(_EFFORTS)), key=lambda other: (abs(other - rank), -other))
    return next(filter(is_known, (_EFFORTS[other] for other in ranks)), None)
