"""Scores, groups, top-k and weights, with one program for each token."""

import torch
import triton
import triton.language as tl

from attention_service.ops import RouterSpec, Routing

_LOWEST = tl.constexpr(-1e30)


@triton.jit
def _best(values: tl.tensor, allowed: tl.tensor, index: tl.tensor, AXIS: tl.constexpr) -> tl.tuple:
    """The largest of those allowed, and its lowest index."""
    top = tl.max(tl.where(allowed, values, float("-inf")), AXIS, keep_dims=True)
    return top, tl.min(tl.where(allowed & (values == top), index, 1 << 30), AXIS, keep_dims=True)


@triton.jit
def _route(
    logits: tl.tensor,
    bias: tl.tensor,
    expert_scales: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    scale: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUPS_USED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The experts lie as [groups, members]."""
    MEMBERS: tl.constexpr = EXPERTS // GROUPS
    token, group, member = (
        tl.program_id(0),
        tl.arange(0, ROWS)[:, None],
        tl.arange(0, COLUMNS)[None, :],
    )
    expert, allowed = group * MEMBERS + member, (group < GROUPS) & (member < MEMBERS)
    x = tl.load(logits + token * EXPERTS + expert, allowed, float("-inf"))
    if SIGMOID:
        scores = 1 / (1 + tl.exp(-x))
    else:
        scores = tl.exp(x - tl.max(x))
        scores /= tl.sum(scores)
    choices = scores
    if bias is not None:
        choices += tl.load(bias + expert, allowed, 0)
    choices = tl.where(choices == choices, choices, _LOWEST)  # so that a NaN still gives valid ids

    if GROUPS_USED < GROUPS:
        ranks, first = _best(choices, allowed, expert, 1)
        if bias is not None and MEMBERS > 1:
            ranks += _best(choices, allowed & (expert != first), expert, 1)[0]
        losing = group < GROUPS
        for _ in tl.static_range(GROUPS_USED):
            losing &= group != _best(ranks, losing, group, 0)[1]
        allowed &= ~losing

    flat: tl.constexpr = ROWS * COLUMNS
    choices, scores = tl.reshape(choices, flat), tl.reshape(scores, flat)
    allowed, expert = tl.reshape(allowed, flat), tl.reshape(expert, flat)
    place = tl.full((flat,), -1, tl.int32)
    for k in tl.static_range(TOP_K):
        place = tl.where(allowed & (expert == _best(choices, allowed, expert, 0)[1]), k, place)
        allowed &= place < 0
    if RENORMALIZE:
        scores /= tl.sum(tl.where(place >= 0, scores, 0)) + 1e-20
    if expert_scales is not None:
        scores *= tl.load(expert_scales + expert, place >= 0, 0)
    tl.store(ids + token * TOP_K + place, expert, place >= 0)
    tl.store(weights + token * TOP_K + place, scores * scale, place >= 0)


def route(
    logits: torch.Tensor,
    spec: RouterSpec,
    bias: torch.Tensor | None,
    expert_scales: torch.Tensor | None,
) -> Routing:
    weights = logits.new_empty(len(logits), spec.top_k)
    ids = torch.empty_like(weights, dtype=torch.int32)
    if len(logits):
        _route[(len(logits),)](
            *(logits.contiguous(), bias, expert_scales, ids, weights, float(spec.scale)),
            EXPERTS=spec.experts,
            TOP_K=spec.top_k,
            SIGMOID=spec.sigmoid,
            RENORMALIZE=spec.renormalize,
            GROUPS=spec.groups,
            GROUPS_USED=spec.groups_used,
            ROWS=triton.next_power_of_2(spec.groups),
            COLUMNS=triton.next_power_of_2(spec.experts // spec.groups),
            num_warps=1,
        )
    return Routing(ids, weights)
