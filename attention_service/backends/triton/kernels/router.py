"""Scores, groups, top-k and weights, with one program for each token.

Other programs of the same launch copy the hidden state in front of the results, so that the three
reach the host in one transfer.
"""

import torch
import triton
import triton.language as tl

from attention_service.backends.triton.kernels.activations import softplus
from attention_service.ops import RouterSpec, Routing

_LOWEST = tl.constexpr(-1e30)
_COPIED = 512  # values that one program copies


@triton.jit
def _best(values: tl.tensor, allowed: tl.tensor, index: tl.tensor, AXIS: tl.constexpr) -> tl.tuple:
    """The largest of those allowed, and its lowest index."""
    top = tl.max(tl.where(allowed, values, float("-inf")), AXIS, keep_dims=True)
    return top, tl.min(tl.where(allowed & (values == top), index, 1 << 30), AXIS, keep_dims=True)


@triton.jit
def _route(
    hidden: tl.tensor,
    logits: tl.tensor,
    logit_bias: tl.tensor,
    bias: tl.tensor,
    expert_scales: tl.tensor,
    packed: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    COPIED: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    ROOT_SOFTPLUS: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUPS_USED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """packed: int32, the bits of all hidden states, then all ids, then the bits of all weights."""
    token = tl.program_id(0).to(tl.int64)
    if tl.program_id(1) > 0:
        column = (tl.program_id(1) - 1) * COPIED + tl.arange(0, COPIED)
        values = tl.load(hidden + token * WIDTH + column, column < WIDTH)
        tl.store(packed + token * WIDTH + column, values.to(tl.int32, bitcast=True), column < WIDTH)
        return

    # The experts lie as [groups, members].
    MEMBERS: tl.constexpr = EXPERTS // GROUPS
    group = tl.arange(0, ROWS)[:, None]
    member = tl.arange(0, COLUMNS)[None, :]
    expert, allowed = group * MEMBERS + member, (group < GROUPS) & (member < MEMBERS)
    x = tl.load(logits + token * EXPERTS + expert, allowed, float("-inf"))
    if logit_bias is not None:
        x += tl.load(logit_bias + expert, allowed, 0)
    if ROOT_SOFTPLUS:
        scores = tl.sqrt(softplus(x))
    elif SIGMOID:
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
    tokens = tl.num_programs(0).to(tl.int64)
    ids = packed + tokens * WIDTH + token * TOP_K + place
    tl.store(ids, expert, place >= 0)
    tl.store(ids + tokens * TOP_K, (scores * scale).to(tl.int32, bitcast=True), place >= 0)


def route(
    hidden: torch.Tensor,
    logits: torch.Tensor,
    logit_bias: torch.Tensor | None,
    spec: RouterSpec,
    bias: torch.Tensor | None,
    expert_scales: torch.Tensor | None,
) -> tuple[torch.Tensor, Routing]:
    tokens, width = hidden.shape
    sizes = [tokens * width, tokens * spec.top_k, tokens * spec.top_k]
    packed = hidden.new_empty(sum(sizes), dtype=torch.int32)
    _route[tokens, 1 + triton.cdiv(width, _COPIED)](
        *(hidden.contiguous(), logits.contiguous(), logit_bias, bias, expert_scales),
        *(packed, float(spec.scale)),
        WIDTH=width,
        COPIED=_COPIED,
        EXPERTS=spec.experts,
        TOP_K=spec.top_k,
        SIGMOID=spec.sigmoid,
        ROOT_SOFTPLUS=spec.root_softplus,
        RENORMALIZE=spec.renormalize,
        GROUPS=spec.groups,
        GROUPS_USED=spec.groups_used,
        ROWS=triton.next_power_of_2(spec.groups),
        COLUMNS=triton.next_power_of_2(spec.experts // spec.groups),
        num_warps=1,
    )
    states, ids, weights = packed.split(sizes)
    shape = tokens, spec.top_k
    routing = Routing(ids.view(shape), weights.view(torch.float32).view(shape))
    return states.view(torch.float32).view(tokens, width), routing
