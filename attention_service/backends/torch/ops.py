"""The ops in plain torch, in f32 on any device. They are the readable reference."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from attention_service.backends.torch.activations import activated
from attention_service.backends.torch.cache import Slots, zeros
from attention_service.backends.torch.choosing import (
    best_of,
    block_scores,
    left_out,
    weighted_scores,
)
from attention_service.backends.torch.past import TorchPastOps
from attention_service.backends.torch.states import History, Recurrence
from attention_service.backends.torch.step import StepTensors
from attention_service.backends.torch.streams import TorchStreamOps
from attention_service.batch import Limits
from attention_service.ops import (
    UNGROUPED,
    Activation,
    DeltaSpec,
    Grouping,
    Heads,
    Norm,
    RouterSpec,
    Routing,
    Update,
    Weights,
)
from moesplit.arrays import Floats
from moesplit.weights import tensors

LoadedRouter: TypeAlias = tuple[RouterSpec, Tensor | None, Tensor | None]  # with its two vectors


def _scores(logits: Tensor, spec: RouterSpec) -> Tensor:
    if spec.root_softplus:
        return functional.softplus(logits).sqrt()
    return logits.sigmoid() if spec.sigmoid else logits.softmax(1)


def _weighted(scores: Tensor, ids: Tensor, router: LoadedRouter) -> Routing:
    spec, _, scales = router
    weights = scores.gather(1, ids)
    if spec.renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    if scales is not None:
        weights = weights * scales.expand_as(scores).gather(1, ids)
    return Routing(ids.int(), weights * spec.scale)


class TorchOps(TorchStreamOps, TorchPastOps):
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

    def new_history(self, rows: int, width: int) -> History:
        data = zeros((self.limits.stored_states + 1, rows, width), "float32", self.device)
        self.states.append(data)
        return History(data)

    def new_entries(self, size: int, ratio: int) -> Slots:
        kind = "f32" if self.limits.kv_type == "f32" else "f16"
        entries = Slots.new(self.limits.pages, 1, size, kind, self.device, ratio)
        self.pages.extend(entries.pages())
        return entries

    def new_cache(
        self, kv_heads: int, head_dim: int, window: int = 0, sparse: bool = False
    ) -> tuple[Slots, Slots]:
        keys = self._new_slots(kv_heads, head_dim, window)
        return keys, self._new_slots(kv_heads, head_dim, window)

    def new_latent_cache(
        self, latent_dim: int, rotary_dim: int, sparse: bool = False
    ) -> tuple[Slots, ...]:
        return tuple(self._new_slots(1, size) for size in (latent_dim, rotary_dim) if size)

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

    def activate(
        self,
        activation: Activation,
        gate: Tensor,
        up: Tensor,
        limits: tuple[float, float] = (0.0, 0.0),
    ) -> Tensor:
        return activated(activation, gate, up, limits)

    def gate(self, x: Tensor, logits: Tensor) -> Tensor:
        return x * logits.sigmoid()

    def add(self, x: Tensor, y: Tensor, scale: float) -> Tensor:
        return torch.add(x, y, alpha=scale)

    def select_outputs(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.step.output_rows)

    def rope_angles(self, frequencies: Tensor, magnitude: float, lag: int = 0) -> Tensor:
        angles = (self.step.positions[:, None] - lag).float() * frequencies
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
        chosen: Tensor | None = None,
        grouping: Grouping = UNGROUPED,
    ) -> Tensor:
        keys, values = cache
        slots = self.step.for_window(window).slots
        keys.write(slots, k.finished(self))
        values.write(slots, v.finished(self))
        heads = q.finished(self).unflatten(1, (-1, keys.size)) * scale
        heads = self._attend(
            heads,
            keys,
            lambda at: (keys.read(at), values.read(at)),
            window,
            sinks,
            chosen,
            grouping,
        )
        return heads if gate is None else heads * gate.sigmoid()

    def latent_attention(
        self,
        q: Tensor,
        rotary_q: Heads | None,
        latent: Heads,
        rotary_k: Heads | None,
        cache: tuple[Slots, ...],
        scale: float,
        chosen: Tensor | None = None,
        grouping: Grouping = UNGROUPED,
    ) -> Tensor:
        latents = cache[0]
        latents.write(self.step.slots, latent.finished(self))
        heads = q.unflatten(1, (-1, latents.size))
        if rotary_q and rotary_k:
            cache[1].write(self.step.slots, rotary_k.finished(self))
            heads = torch.cat([heads, rotary_q.finished(self).unflatten(1, (-1, rotary_q.size))], 2)

        def read(slots: Tensor) -> tuple[Tensor, Tensor]:
            parts = [each.read(slots) for each in cache]
            return torch.cat(parts, dim=2), parts[0]

        return self._attend(heads * scale, latents, read, 0, None, chosen, grouping)

    def store_keys(self, cache: Slots | tuple[Slots, ...], *parts: Heads) -> None:
        for slots, part in zip([cache] if isinstance(cache, Slots) else cache, parts, strict=True):
            slots.write(self.step.slots, part.finished(self))

    def choose_keys(self, q: Heads, k: Heads, weights: Tensor, cache: Slots, top_k: int) -> Tensor:
        cache.write(self.step.slots, k.finished(self))
        return best_of(weighted_scores(self.step, q.finished(self), weights, cache), top_k)

    def choose_blocks(self, q: Heads, k: Heads, cache: Slots, top_k: int, block: int) -> Tensor:
        cache.write(self.step.slots, k.finished(self))
        chosen = best_of(block_scores(self.step, q.finished(self), cache, block), top_k)
        return chosen.view(len(q.values), -1)

    def _attend(
        self,
        q: Tensor,
        cache: Slots,
        read: Callable[[Tensor], tuple[Tensor, Tensor]],
        window: int,
        sinks: Tensor | None,
        chosen: Tensor | None,
        grouping: Grouping,
    ) -> Tensor:
        """q: [tokens, heads, size]. `read` gives keys and values, [kv_heads, slots, size]."""
        results = []
        step = self.step.for_window(window)
        horizons = step.positions if step.horizons is None else step.horizons
        for places, slots, parts in step.sequences(cache):
            keys, values = read(slots)
            for rows in parts:
                positions = self.step.positions[rows]
                hidden = places > horizons[rows, None, None]
                if window:
                    hidden = hidden | (positions[:, None, None] - places >= window)
                if chosen is not None:
                    hidden = hidden | left_out(chosen[rows], places, positions, grouping)
                groups = q[rows].unflatten(1, (len(keys), -1))
                scores = torch.einsum("tkgd,ksd->tkgs", groups, keys)
                scores = scores.masked_fill(hidden[:, :, None], -torch.inf)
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
        spec, bias, _ = router
        if logit_bias is not None:
            logits = logits + logit_bias
        scores = _scores(logits, spec)
        choices = scores if bias is None else scores + bias
        if spec.groups_used < spec.groups:
            members = choices.unflatten(1, (spec.groups, -1))
            counted = 1 if bias is None else min(2, members.shape[2])
            ranks = members.topk(counted).values.sum(2)
            losers = torch.ones_like(ranks, dtype=torch.bool)
            losers.scatter_(1, ranks.topk(spec.groups_used).indices, False)
            choices = members.masked_fill(losers[:, :, None], -torch.inf).flatten(1)
        return hidden, _weighted(scores, choices.topk(spec.top_k).indices, router)

    def route_as_given(self, logits: Tensor, router: LoadedRouter, ids: Tensor) -> Routing:
        spec = router[0]
        return _weighted(_scores(logits, spec), ids.long().clamp(0, spec.experts - 1), router)

    def __str__(self) -> str:
        return "plain ops"
