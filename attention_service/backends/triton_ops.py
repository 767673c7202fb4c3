"""The torch ops, with Triton kernels in place of the hot ones. The rest are torch's own."""

from collections.abc import Iterator

import torch
from torch import Tensor

from attention_service.backends.panels import PanelOps
from attention_service.backends.torch_cache import Slots
from attention_service.backends.torch_ops import LoadedRouter
from attention_service.backends.torch_states import Recurrence
from attention_service.backends.triton_kernels.attention import PagedAttention
from attention_service.backends.triton_kernels.delta import gated_delta
from attention_service.backends.triton_kernels.heads import finish_heads
from attention_service.backends.triton_kernels.indexer import score_keys
from attention_service.backends.triton_kernels.matmul import project
from attention_service.backends.triton_kernels.router import route
from attention_service.batch import Limits
from attention_service.ops import Heads, Routing, Weights

_MOST_SCORES = 1 << 25  # of the indexer at a time


class TritonOps(PanelOps):
    def __init__(self, device: torch.device, limits: Limits) -> None:
        super().__init__(device, limits)
        on_gpu = device.type == "cuda"
        self.processors = (
            torch.cuda.get_device_properties(device).multi_processor_count if on_gpu else 1
        )

    def project(self, x: Tensor, *matrices: Weights) -> list[Tensor]:
        return project(x, matrices)

    def project_heads(self, x: Tensor, stack: Weights) -> Tensor:
        return project(x, [stack])[0]

    def attention(
        self,
        q: Heads,
        k: Heads,
        v: Heads,
        cache: tuple[Slots, Slots],
        scale: float,
        window: int,
        sinks: Tensor | None,
    ) -> Tensor:
        queries = finish_heads(q, k, v, cache, self.step.slots)
        return PagedAttention(queries, None, cache, scale, window, sinks, self.step).run(
            self.processors
        )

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
        rotary = finish_heads(rotary_q, latent, rotary_k, cache, self.step.slots)
        return PagedAttention(q.contiguous(), rotary, cache, scale, 0, None, self.step, chosen).run(
            self.processors
        )

    def _key_scores(self, q: Tensor, weights: Tensor, cache: Slots) -> Iterator[Tensor]:
        longest = max(length for _, length in self.step.runs)
        q, weights, count = q.contiguous(), weights.contiguous(), max(1, _MOST_SCORES // longest)
        for first in range(0, len(q), count):
            rows = range(first, min(first + count, len(q)))
            yield score_keys(q, weights, cache, self.step, rows, longest)

    def gated_delta(
        self, q: Tensor, k: Tensor, v: Tensor, decays: Tensor, rates: Tensor, recurrence: Recurrence
    ) -> Tensor:
        return gated_delta(recurrence, torch.cat([q, k, v], 1), decays, rates, self.step.states)

    def route(self, logits: Tensor, router: LoadedRouter) -> Routing:
        return route(logits, *router)

    def __str__(self) -> str:
        return "Triton kernels"
