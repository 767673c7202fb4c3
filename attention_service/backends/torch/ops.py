"""The ops in plain torch, in f32 on any device. They are the readable reference."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from attention_service.backends.torch.cache import Slots
from attention_service.backends.torch.states import Recurrence, StateIndices
from attention_service.batch import Limits
from attention_service.ops import (
    Activation,
    DeltaSpec,
    Heads,
    Norm,
    RouterSpec,
    Routing,
    Update,
    Weights,
)
from moesplit._kernels import PAGE_TOKENS
from moesplit.arrays import Floats
from moesplit.weights import tensors

_QUERY_ROWS = 64  # at a time, which bounds the memory of the scores
_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "swiglu": functional.silu,
    "geglu": partial(functional.gelu, approximate="tanh"),
    "glu": torch.sigmoid,
}

LoadedRouter: TypeAlias = tuple[RouterSpec, Tensor | None, Tensor | None]  # with its two vectors


@dataclass(frozen=True, slots=True)
class StepTensors:
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens], where in the cache each token's key and value go
    table_starts: Tensor  # [tokens], where each token's sequence starts in page_table
    page_table: Tensor  # the sequences' pages, in one row
    output_rows: Tensor
    states: StateIndices
    # The rows of each sequence, and a length that it does not exceed. The host knows these.
    runs: list[tuple[range, int]]
    decoding: int  # so many leading runs have one token each
    windowed: "StepTensors | None" = None  # with the window layers' own slots and table_starts

    def for_window(self, window: int) -> "StepTensors":
        if window and self.windowed:
            return replace(self.windowed, runs=self.runs)
        return self


class TorchOps:
    step: StepTensors  # the backend points this at the current step

    def __init__(self, device: torch.device, limits: Limits) -> None:
        self.device, self.limits = device, limits
        self.pages: list[Tensor] = []
        self.window_pages: list[Tensor] = []
        self.states: list[Tensor] = []

    def load_matrix(self, tensor: tensors.Tensor, transposed: bool = False) -> Weights:
        matrix = self.load_vector(tensor.floats())
        tensor.release()
        return matrix.mT if transposed else matrix

    def load_vector(self, values: Floats) -> Tensor:
        return torch.from_numpy(values).to(self.device)

    def load_router(self, spec: RouterSpec) -> LoadedRouter:
        bias, scales = (
            None if values is None else self.load_vector(values)
            for values in (spec.bias, spec.expert_scales)
        )
        return spec, bias, scales

    def new_recurrence(self, spec: DeltaSpec) -> Recurrence:
        recurrence = Recurrence.new(spec, self.limits.stored_states, self.device)
        self.states += [recurrence.matrices, recurrence.histories]
        return recurrence

    def new_cache(self, kv_heads: int, head_dim: int, window: int = 0) -> tuple[Slots, Slots]:
        keys = self._new_slots(kv_heads, head_dim, window)
        return keys, self._new_slots(kv_heads, head_dim, window)

    def new_latent_cache(
        self, latent_dim: int, rotary_dim: int, sparse: bool = False
    ) -> tuple[Slots, Slots]:
        return self._new_slots(1, latent_dim), self._new_slots(1, rotary_dim)

    def new_key_cache(self, size: int) -> Slots:
        return self._new_slots(1, size)

    def _new_slots(self, heads: int, size: int, window: int = 0) -> Slots:
        count = self.limits.pages_for(window)
        slots = Slots.new(count, heads, size, self.limits.kv_type, self.device)
        pages = self.pages if count == self.limits.pages else self.window_pages
        pages.extend(slots.pages())
        return slots

    def rms_norm(self, x: Tensor, vector: Tensor, epsilon: float) -> Tensor:
        runs = x.unflatten(1, (-1, len(vector)))
        return functional.rms_norm(runs, [len(vector)], vector, epsilon).flatten(1)

    def gated_norm(self, x: Tensor, norm: Norm, gate: Tensor) -> Tensor:
        return self.activate("swiglu", gate, norm(self, x))

    def add_norm(
        self, x: Tensor, update: Update, norms: Sequence[Norm], scale: float, stream_scale: float
    ) -> tuple[Tensor, list[Tensor]]:
        x = update.added_to(self, x, scale, stream_scale)
        return x, [norm(self, x) for norm in norms]

    def project(self, x: Tensor, *matrices: Weights) -> list[Tensor]:
        return [functional.linear(x, matrix) for matrix in matrices]

    def project_heads(self, x: Tensor, stack: Weights) -> Tensor:
        return torch.einsum("thc,hrc->thr", x.unflatten(1, (len(stack), -1)), stack).flatten(1)

    def add_bias(self, x: Tensor, vector: Tensor) -> Tensor:
        return x + vector

    def center(self, x: Tensor) -> Tensor:
        return x - x.mean(1, keepdim=True)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return (x / cap).tanh_().mul_(cap)

    def activate(self, activation: Activation, gate: Tensor, up: Tensor) -> Tensor:
        return _ACTIVATIONS[activation](gate) * up

    def gate(self, x: Tensor, logits: Tensor) -> Tensor:
        return x * logits.sigmoid()

    def add(self, x: Tensor, y: Tensor, scale: float) -> Tensor:
        return torch.add(x, y, alpha=scale)

    def select_outputs(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.step.output_rows)

    def rope_angles(self, frequencies: Tensor, magnitude: float) -> Tensor:
        angles = self.step.positions[:, None].float() * frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=1) * magnitude

    def rope(self, x: Tensor, angles: Tensor, head_dim: int, adjacent: bool) -> Tensor:
        cos, sin = angles[:, None].chunk(2, dim=2)  # [tokens, 1, pairs]
        pairs, heads = cos.shape[2], x.unflatten(1, (-1, head_dim))
        shape, dim = ((pairs, 2), 3) if adjacent else ((2, pairs), 2)
        a, b = heads[:, :, : 2 * pairs].unflatten(2, shape).unbind(dim)  # [tokens, heads, pairs]
        turned = torch.stack([a * cos - b * sin, b * cos + a * sin], dim).flatten(2)
        return torch.cat([turned, heads[:, :, 2 * pairs :]], dim=2).flatten(1)

    def attention(
        self,
        q: Heads,
        k: Heads,
        v: Heads,
        cache: tuple[Slots, Slots],
        scale: float,
        window: int,
        sinks: Tensor | None,
        gate: Tensor | None = None,
    ) -> Tensor:
        keys, values = cache
        slots = self.step.for_window(window).slots
        keys.write(slots, k.finished(self))
        values.write(slots, v.finished(self))
        heads = q.finished(self).unflatten(1, (-1, keys.size)) * scale
        heads = self._attend(heads, lambda at: (keys.read(at), values.read(at)), window, sinks)
        return heads if gate is None else heads * gate.sigmoid()

    def latent_attention(
        self,
        q: Tensor,
        rotary_q: Heads,
        latent: Heads,
        rotary_k: Heads,
        cache: tuple[Slots, Slots],
        scale: float,
        chosen: Tensor | None = None,
    ) -> Tensor:
        latents, rotaries = cache
        latents.write(self.step.slots, latent.finished(self))
        rotaries.write(self.step.slots, rotary_k.finished(self))

        def read(slots: Tensor) -> tuple[Tensor, Tensor]:
            values = latents.read(slots)
            return torch.cat([values, rotaries.read(slots)], dim=2), values

        parts = [
            q.unflatten(1, (-1, latents.size)),
            rotary_q.finished(self).unflatten(1, (-1, rotaries.size)),
        ]
        return self._attend(torch.cat(parts, dim=2) * scale, read, 0, None, chosen)

    def choose_keys(self, q: Heads, k: Heads, weights: Tensor, cache: Slots, top_k: int) -> Tensor:
        """The positions ascend, and the filler is 0."""
        cache.write(self.step.slots, k.finished(self))
        heads = q.finished(self).unflatten(1, (-1, cache.size))
        chosen = []
        for places, slots, parts in self._runs():
            [keys] = cache.read(slots)
            for rows in parts:
                positions = self.step.positions[rows, None]
                scores = (weights[rows, None] @ (heads[rows] @ keys.T).relu())[:, 0].nan_to_num()
                scores = scores.masked_fill(places > positions, -torch.inf)
                best = scores.argsort(dim=1, descending=True, stable=True)[:, :top_k].sort().values
                best = best.masked_fill(best > positions, 0).int()
                chosen.append(functional.pad(best, (0, top_k - best.shape[1])))
        return torch.cat(chosen)

    def _runs(self, window: int = 0) -> Iterator[tuple[Tensor, Tensor, list[slice]]]:
        """Each sequence's positions and their slots, and its rows in small parts."""
        step = self.step.for_window(window)
        last_page = self.limits.pages_for(window) - 1
        for run, length in step.runs:
            places = torch.arange(length, device=self.device)
            pages = step.page_table.index_select(
                0, step.table_starts[run.start] + places // PAGE_TOKENS
            ).clamp(max=last_page)  # in a graph, a run's length reaches into other tables
            parts = [
                slice(first, min(first + _QUERY_ROWS, run.stop)) for first in run[::_QUERY_ROWS]
            ]
            yield places, pages * PAGE_TOKENS + places % PAGE_TOKENS, parts

    def _attend(
        self,
        q: Tensor,
        read: Callable[[Tensor], tuple[Tensor, Tensor]],
        window: int,
        sinks: Tensor | None,
        chosen: Tensor | None = None,
    ) -> Tensor:
        """q: [tokens, heads, size]. `read` gives keys and values, [kv_heads, slots, size]."""
        results = []
        for places, slots, parts in self._runs(window):
            keys, values = read(slots)
            for rows in parts:
                ages = self.step.positions[rows, None] - places
                hidden = (ages < 0) | (ages >= window) if window else ages < 0
                if chosen is not None:  # filler comes only where every key is chosen anyway
                    hidden = hidden | torch.ones_like(hidden).scatter(1, chosen[rows].long(), False)
                groups = q[rows].unflatten(1, (len(keys), -1))
                scores = torch.einsum("tkgd,ksd->tkgs", groups, keys)
                scores = scores.masked_fill(hidden[:, None, None], -torch.inf)
                if sinks is not None:
                    extra = sinks.view(1, len(keys), -1, 1).expand(len(scores), -1, -1, -1)
                    scores = torch.cat([scores, extra], dim=3)
                shares = scores.softmax(3)[..., : len(places)]
                results.append(torch.einsum("tkgs,ksd->tkgd", shares, values).flatten(1))
        return torch.cat(results)

    def gated_delta(
        self, q: Tensor, k: Tensor, v: Tensor, decays: Tensor, rates: Tensor, recurrence: Recurrence
    ) -> Tensor:
        return recurrence.run(torch.cat([q, k, v], 1), decays, rates, self.step.states)

    def route(
        self, hidden: Tensor, logits: Tensor, router: LoadedRouter, logit_bias: Tensor | None = None
    ) -> tuple[Tensor, Routing]:
        spec, bias, scales = router
        if logit_bias is not None:
            logits = logits + logit_bias
        scores = logits.sigmoid() if spec.sigmoid else logits.softmax(1)
        choices = scores if bias is None else scores + bias
        if spec.groups_used < spec.groups:
            members = choices.unflatten(1, (spec.groups, -1))
            counted = 1 if bias is None else min(2, members.shape[2])
            ranks = members.topk(counted).values.sum(2)
            losers = torch.ones_like(ranks, dtype=torch.bool)
            losers.scatter_(1, ranks.topk(spec.groups_used).indices, False)
            choices = members.masked_fill(losers[:, :, None], -torch.inf).flatten(1)
        ids = choices.topk(spec.top_k).indices
        weights = scores.gather(1, ids)
        if spec.renormalize:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        if scales is not None:
            weights = weights * scales.expand_as(scores).gather(1, ids)
        return hidden, Routing(ids.int(), weights * spec.scale)

    def __str__(self) -> str:
        return "plain ops"
