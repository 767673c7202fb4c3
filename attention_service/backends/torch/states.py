"""The torch backend's recurrent states, and the recurrences on them in plain torch."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from attention_service.backends.torch.cache import zeros
from attention_service.ops import DeltaSpec


@dataclass(frozen=True, slots=True)
class StateIndices:
    """For each of a step's tokens. StepBatch says what they mean."""

    positions: Tensor
    reads: Tensor
    writes: Tensor
    firsts: Tensor  # the row at which its sequence starts


@dataclass(frozen=True, slots=True)
class Recurrence:
    spec: DeltaSpec
    taps: Tensor
    decay_scales: Tensor
    decay_biases: Tensor
    tap_biases: Tensor | None
    skips: Tensor | None
    matrices: Tensor  # [states, value heads, key_dim, value_dim]
    histories: Tensor  # the convolution's last inputs, [states, taps - 1, channels]

    @classmethod
    def new(cls, spec: DeltaSpec, states: int, device: torch.device) -> "Recurrence":
        taps, scales, biases = (
            torch.from_numpy(values).to(device)
            for values in (spec.taps, spec.decay_scales, spec.decay_biases)
        )
        tap_biases, skips = (
            None if values is None else torch.from_numpy(values).to(device)
            for values in (spec.tap_biases, spec.skips)
        )
        return cls(
            *(spec, taps, scales, biases, tap_biases, skips),
            zeros((states, spec.value_heads, spec.key_dim, spec.value_dim), "float32", device),
            zeros((states, len(taps) - 1, taps.shape[1]), "float32", device),
        )

    def run(self, inputs: Tensor, decays: Tensor, rates: Tensor, at: StateIndices) -> Tensor:
        """inputs: [tokens, channels]. Where a sequence starts is data, so it can be captured."""
        logits = (decays + self.decay_biases).unflatten(1, (self.spec.value_heads, -1, 1))
        times = functional.softplus(logits)
        scales = self.decay_scales[:, None, None]
        bound = self.spec.decay_bound
        decays = (bound * (-scales * logits).sigmoid() if bound else scales * times).exp()
        rates = rates.sigmoid()[:, :, None, None] if self.skips is None else times
        state, history = torch.zeros_like(self.matrices[0]), torch.zeros_like(self.histories[0])
        results = []
        for token, (x, decay, rate) in enumerate(zip(inputs, decays, rates, strict=True)):
            state = _resumed(self.matrices, state, at, token)
            window = torch.cat([_resumed(self.histories, history, at, token), x[None]])
            mixed = (window * self.taps).sum(0)
            q, k, v = self._heads(mixed if self.tap_biases is None else mixed + self.tap_biases)
            history = window[1:]
            state = state * decay
            if self.skips is None:
                state = state + k.mT * (v - k @ state) * rate
                results.append((q @ state).flatten())
            else:
                state = state + k.mT * v * rate
                results.append((q @ state + v * self.skips[:, None, None]).flatten())
            _keep(self.matrices, state, at.writes[token : token + 1])
            _keep(self.histories, history, at.writes[token : token + 1])
        return torch.stack(results)

    def _heads(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each is [value heads, 1, size]."""
        spec = self.spec
        x = functional.silu(x)
        group, width = spec.value_heads // spec.key_heads, 2 * spec.key_heads * spec.key_dim
        both = x[:width].view(2, spec.key_heads, 1, spec.key_dim)
        if self.skips is None:
            both = both * (both.square().sum(3, keepdim=True) + 1e-6).rsqrt()
        q, k = both.repeat(1, group, 1, 1) if spec.tiled else both.repeat_interleave(group, 1)
        length = spec.key_dim**-0.5 if self.skips is None else 1.0
        return q * length, k, x[width:].view(spec.value_heads, 1, -1)


@dataclass(frozen=True, slots=True)
class History:
    data: Tensor  # [states + 1, rows, width], the latest first. The last takes what nobody keeps

    @property
    def rows(self) -> int:
        return self.data.shape[1]

    def look_back(self, x: Tensor, at: StateIndices, tokens: slice, ages: Tensor) -> Tensor:
        """[tokens, ages, width], with zeros from before a sequence's start."""
        firsts = at.firsts[tokens, None].long()
        sources = torch.arange(len(x), device=x.device)[tokens, None] - ages
        states = at.reads.index_select(0, firsts[:, 0])[:, None]
        places = states * self.rows + (firsts - 1 - sources).clamp(0)
        stored = functional.embedding(places, self.data.flatten(0, 1))
        fresh = functional.embedding(sources.clamp(0), x)
        rows = torch.where((sources >= firsts)[..., None], fresh, stored)
        return rows.masked_fill((ages > at.positions[tokens, None])[..., None], 0)


def _resumed(store: Tensor, running: Tensor, at: StateIndices, token: int) -> Tensor:
    read = at.reads[token : token + 1]
    stored = store.index_select(0, read.clamp(0))[0]
    return torch.where(read < 0, running, stored.masked_fill(at.positions[token] == 0, 0))


def _keep(store: Tensor, values: Tensor, write: Tensor) -> None:
    index = write.clamp(0).long()
    store.index_copy_(0, index, torch.where(write < 0, store.index_select(0, index), values))
