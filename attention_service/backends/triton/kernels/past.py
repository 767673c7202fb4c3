"""Kernels that look back at a sequence's latest rows, in the step or in its history.

A `past` is the tuple of the step's rows and their history. `at` is StateIndices, as a tuple.
"""

import torch
import triton
import triton.language as tl

from attention_service.backends.torch.cache import F16_MAX, Slots
from attention_service.backends.torch.states import StateIndices
from attention_service.backends.torch.step import StepTensors
from attention_service.backends.triton.kernels.pages import entry_slots, read_cache
from attention_service.backends.triton.kernels.splits import softmax_step
from attention_service.backends.triton.kernels.tiles import columns_for
from attention_service.ops import Past

_AGES, _COLUMNS = 16, 128  # that a program takes at a time
_HEADS = 16
_F16_MAX = tl.constexpr(F16_MAX)


@triton.jit
def _look_back(
    past: tl.tuple,
    at: tl.tuple,
    token: tl.tensor,
    age: tl.tensor,
    column: tl.tensor,
    wanted: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Zeros where it is not wanted, or lies before the sequence's start."""
    x, history = past
    positions, reads, _, firsts = at
    first = tl.load(firsts + token)
    source = token - age
    stored = tl.load(reads + first).to(tl.int64) * ROWS + (first - 1 - source)
    wanted = wanted & (age <= tl.load(positions + token))
    fresh = tl.load(x + source * WIDTH + column, wanted & (source >= first), 0)
    return fresh + tl.load(history + stored * WIDTH + column, wanted & (source < first), 0)


@triton.jit
def _remember(
    past: tl.tuple,
    at: tl.tuple,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    AGES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The grid is tokens by parts of a row."""
    token = tl.program_id(0).to(tl.int64)
    state = tl.load(at[2] + token).to(tl.int64)
    if state >= 0:
        column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        for first in range(0, ROWS, AGES):
            age = first + tl.arange(0, AGES)[:, None]
            inside = (age < ROWS) & (column < WIDTH)
            rows = _look_back(past, at, token, age, column, inside, ROWS, WIDTH)
            tl.store(past[1] + (state * ROWS + age) * WIDTH + column, rows, inside)


@triton.jit
def _pool(
    values: tl.tuple,
    logits: tl.tuple,
    biases: tl.tensor,
    out: tl.tensor,
    at: tl.tuple,
    RATIO: tl.constexpr,
    MEMBERS: tl.constexpr,
    ROWS: tl.constexpr,
    SIZE: tl.constexpr,
    AGES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The grid is tokens by parts of a result."""
    WIDTH: tl.constexpr = SIZE * (MEMBERS // RATIO)
    token = tl.program_id(0).to(tl.int64)
    length = tl.load(at[0] + token) + 1
    dim = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mean = tl.zeros((1, COLUMNS), tl.float32)
    if length % RATIO == 0:
        age = tl.arange(0, AGES)[:, None]
        column = dim + tl.where(age < RATIO, WIDTH - SIZE, 0)
        is_member = age < tl.minimum(MEMBERS, length)
        inside = is_member & (dim < SIZE)
        scores = tl.zeros((AGES, COLUMNS), tl.float32)
        if biases is not None:
            scores += _look_back(logits, at, token, age, column, inside, ROWS, WIDTH)
            scores += tl.load(biases + (RATIO - 1 - age % RATIO) * WIDTH + column, inside, 0)
        scores = tl.where(is_member, scores, float("-inf"))
        shares = tl.exp(scores - tl.max(scores, 0, keep_dims=True))
        rows = _look_back(values, at, token, age, column, inside, ROWS, WIDTH)
        mean = tl.sum(rows * shares, 0, keep_dims=True) / tl.sum(shares, 0, keep_dims=True)
    tl.store(out + token * SIZE + dim, mean, dim < SIZE)


@triton.jit
def _attend_to(query: tl.tensor, keys: tl.tensor, is_seen: tl.tensor, sums: tl.tuple) -> tl.tuple:
    """Takes (top, total, summed) through some more keys, which are also their values."""
    top, total, summed = sums
    scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
    scores = tl.where(is_seen[None, :], scores, float("-inf"))
    weights, kept, top, total = softmax_step(scores, top, total)
    return top, total, tl.dot(weights.to(keys.dtype), keys, summed * kept, input_precision="ieee")


@triton.jit
def _attend_compressed(
    q: tl.tensor,
    recent: tl.tuple,
    entries: tl.tensor,
    chosen: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    at: tl.tuple,
    table_starts: tl.tensor,
    page_table: tl.tensor,
    scale: tl.tensor,
    ROWS: tl.constexpr,
    RATIO: tl.constexpr,
    TOP_K: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    DOT: tl.constexpr,
) -> None:
    """The grid is tokens by tiles of heads."""
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(at[0] + token)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)
    dim = tl.arange(0, COLUMNS)[None, :]
    places = (token * GROUP + head[:, None]) * SIZE + dim
    inside = (head[:, None] < GROUP) & (dim < SIZE)
    query = (tl.load(q + places, inside, 0) * scale).to(DOT)

    top = tl.load(sinks + head, head < GROUP, 0)  # a key before all others, whose value is zero
    total = tl.full((HEADS,), 1.0, tl.float32)
    summed = tl.zeros((HEADS, COLUMNS), tl.float32)
    count = tl.minimum(position, ROWS) + 1
    for first in range(0, count, KEYS):
        age = first + tl.arange(0, KEYS)
        wanted = (age[:, None] < count) & (dim < SIZE)
        rows = _look_back(recent, at, token, age[:, None], dim, wanted, ROWS, SIZE)
        keys = tl.clamp(rows, -_F16_MAX, _F16_MAX).to(DOT)
        top, total, summed = _attend_to(query, keys, age < count, (top, total, summed))

    if entries is not None:
        pages = page_table + tl.load(table_starts + token)
        count = (position + 1) // RATIO
        if chosen is not None:
            count = tl.minimum(count, TOP_K)
        for first in range(0, count, KEYS):
            place = first + tl.arange(0, KEYS)
            entry = tl.minimum(place, count - 1)
            if chosen is not None:
                entry = tl.load(chosen + token * TOP_K + entry)
            keys = read_cache(entries, None, entry_slots(pages, entry, RATIO), SIZE, 0, COLUMNS)
            top, total, summed = _attend_to(query, keys, place < count, (top, total, summed))
    tl.store(out + places, summed / total[:, None], inside)


def _past(rows: Past) -> tuple[torch.Tensor, torch.Tensor]:
    return rows.values.contiguous(), rows.history.data


def _indices(at: StateIndices) -> tuple[torch.Tensor, ...]:
    return at.positions, at.reads, at.writes, at.firsts


def remember(rows: Past, at: StateIndices) -> None:
    tokens, width = rows.values.shape
    _remember[tokens, triton.cdiv(width, _COLUMNS)](
        _past(rows), _indices(at), rows.history.rows, width, _AGES, _COLUMNS
    )


def pool(
    values: Past,
    logits: Past | None,
    biases: torch.Tensor | None,
    ratio: int,
    overlaps: bool,
    at: StateIndices,
) -> torch.Tensor:
    tokens, width = values.values.shape
    size = width >> overlaps
    members = ratio << overlaps
    ages = triton.next_power_of_2(members)
    columns = max(16, min(_COLUMNS, _AGES * _COLUMNS // ages))
    out: torch.Tensor = values.values.new_empty(tokens, size)
    _pool[tokens, triton.cdiv(size, columns)](
        *(_past(values), _past(logits or values), biases, out, _indices(at)),
        *(ratio, members, values.history.rows, size, ages, columns),
    )
    return out


def compressed_attention(
    q: torch.Tensor,
    recent: Past,
    entries: Slots | None,
    chosen: torch.Tensor | None,
    scale: float,
    sinks: torch.Tensor,
    step: StepTensors,
    dot: tl.dtype,
) -> torch.Tensor:
    size = recent.values.shape[1]
    out = q.new_empty(q.shape)
    _attend_compressed[len(q), triton.cdiv(len(sinks), _HEADS)](
        *(q.contiguous(), _past(recent), entries.data if entries else None, chosen, sinks, out),
        *(_indices(step.states), step.table_starts, step.page_table, float(scale)),
        ROWS=recent.history.rows,
        RATIO=entries.ratio if entries else 1,
        TOP_K=0 if chosen is None else chosen.shape[1],
        GROUP=len(sinks),
        SIZE=size,
        COLUMNS=columns_for(size),
        HEADS=_HEADS,
        KEYS=_AGES,
        DOT=dot,
        num_warps=8,
        num_stages=1,
    )
    return out
