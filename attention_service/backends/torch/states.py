"""The torch backend's recurrent states, and Gated DeltaNet on them in plain torch."""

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


@dataclass(frozen=True, slots=True)
class Recurrence:
    spec: DeltaSpec
    taps: Tensor
    decay_scales: Tensor
    decay_biases: Tensor
    matrices: Tensor  # [states, value heads, key_dim, value_dim]
    histories: Tensor  # the convolution's last inputs, [states, taps - 1, channels]

    @classmethod
    def new(cls, spec: DeltaSpec, states: int, device: torch.device) -> "Recurrence":
        taps, scales, biases = (
            torch.from_numpy(values).to(device)
            for values in (spec.taps, spec.decay_scales, spec.decay_biases)
        )
        return cls(
            *(spec, taps, scales, biases),
            zeros((states, spec.value_heads, spec.key_dim, spec.value_dim), "float32", device),
            zeros((states, len(taps) - 1, taps.shape[1]), "float32", device),
        )

    def run(self, inputs: Tensor, decays: Tensor, rates: Tensor, at: StateIndices) -> Tensor:
        """inputs: [tokens, channels]. Where a sequence starts is data, so it can be captured."""
        decays = (self.decay_scales * functional.softplus(decays + self.decay_biases)).exp()
        state, history = torch.zeros_like(self.matrices[0]), torch.zeros_like(self.histories[0])
        results = []
        for token, (x, decay, rate) in enumerate(zip(inputs, decays, rates.sigmoid(), strict=True)):
            state = _resumed(self.matrices, state, at, token)
            window = torch.cat([_resumed(self.histories, history, at, token), x[None]])
            q, k, v = self._heads(functional.silu((window * self.taps).sum(0)))
            state, history = state * decay[:, None, None], window[1:]
            state = state + k.mT * (v - k @ state) * rate[:, None, None]
            results.append((q @ state).flatten())
            _keep(self.matrices, state, at.writes[token : token + 1])
            _keep(self.histories, history, at.writes[token : token + 1])
        return torch.stack(results)

    def _heads(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each is [value heads, 1, size]."""
        spec = self.spec
        group, width = spec.value_heads // spec.key_heads, 2 * spec.key_heads * spec.key_dim
        both = x[:width].view(2, spec.key_heads, 1, spec.key_dim)
        both = both * (both.square().sum(3, keepdim=True) + 1e-6).rsqrt()
        q, k = both.repeat(1, group, 1, 1) if spec.tiled else both.repeat_interleave(group, 1)
        return q * spec.key_dim**-0.5, k, x[width:].view(spec.value_heads, 1, -1)


def _resumed(store: Tensor, running: Tensor, at: StateIndices, token: int) -> Tensor:
    read = at.reads[token : token + 1]
    stored = store.index_select(0, read.clamp(0))[0]
    return torch.where(read < 0, running, stored.masked_fill(at.positions[token] == 0, 0))


def _keep(store: Tensor, values: Tensor, write: Tensor) -> None:
    index = write.clamp(0).long()
    store.index_copy_(0, index, torch.where(write < 0, store.index_select(0, index), values))
