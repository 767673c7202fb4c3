"""How far a kernel's result is from the plain op's."""

import math

import torch
from torch import Tensor

# With fewer values than this, their own size is too uncertain a measure for their error.
LEAST_VALUES = 32
# One value may be off by so many times what a row may. Real matrices have rows far larger than
# the rest, and with them larger errors.
_ONE_VALUE = 12
_MOST_VALUES = 1 << 21  # at a time, since the KV cache leaves the device little memory


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """That of the worst row, or of the worst single value. Infinite for a stray NaN or infinity."""
    if not expected.numel():
        return 0.0
    rows = len(expected) if expected[0].numel() >= LEAST_VALUES else 1
    at_once = max(1, _MOST_VALUES * rows // expected.numel())
    parts = (x.reshape(rows, -1).split(at_once) for x in (actual, expected))
    return max(map(_error_of_rows, *parts))


def _error_of_rows(actual: Tensor, expected: Tensor) -> float:
    is_finite = expected.isfinite()
    if not torch.equal(actual.isfinite(), is_finite):
        return math.inf
    errors = (actual.float() - expected).where(is_finite, 0).abs()
    sizes = expected.float().where(is_finite, 0).abs()
    row_sizes = sizes.norm(dim=1, keepdim=True).clamp(min=1e-30)
    of_rows = (errors.norm(dim=1, keepdim=True) / row_sizes).max()
    usual_sizes = row_sizes / math.sqrt(sizes.shape[1])
    of_values = (errors / (sizes + usual_sizes)).max() / _ONE_VALUE
    return float(torch.maximum(of_rows, of_values).nan_to_num(math.inf, math.inf))


def described(error: float, step: str) -> str:
    """It follows a kernel's name."""
    if math.isinf(error):
        return f"gives a NaN, an infinity or a wrong choice in {step}"
    return f"is off by {error:.1%} in {step}"


def choice_error(chosen: Tensor, scores: Tensor) -> float:
    """How far the worst of a row's choices falls short of the best that it left, in deviations.

    So a near tie may go either way. What a row cannot see has a score of minus infinity, and
    where it sees fewer than it may choose, its last choices are filler.
    """
    is_visible = scores > -math.inf
    visible = is_visible.sum(1, keepdim=True)
    is_real = torch.arange(chosen.shape[1], device=chosen.device) < visible
    if ((chosen < 0) | (chosen >= scores.shape[1])).any():
        return math.inf
    places = chosen.where(is_real, chosen[:, :1]).long()
    is_chosen = torch.zeros_like(is_visible).scatter_(1, places, True)
    if not torch.equal((is_chosen & is_visible).sum(1), is_real.sum(1)):
        return math.inf  # it took one twice, or one from the future
    worst_taken = scores.where(is_chosen, math.inf).amin(1)
    best_left = scores.where(~is_chosen, -math.inf).amax(1)
    deviations = (scores.where(is_visible, 0).square().sum(1) / visible[:, 0]).sqrt()
    shortfalls = (best_left - worst_taken).clamp(min=0) / deviations.clamp(min=1e-30)
    return float(shortfalls.where(visible[:, 0] > 0, 0).max())
