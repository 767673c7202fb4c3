"""The torch ops, with Triton kernels in place of the hot ones. The rest are torch's own."""

from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from attention_service.backends.torch.cache import Slots
from attention_service.backends.torch.ops import LoadedRouter
from attention_service.backends.torch.panels import PanelOps
from attention_service.backends.torch.states import Recurrence
from attention_service.backends.triton.kernels.activations import activate, soft_cap
from attention_service.backends.triton.kernels.attention import GroupedAttention
from attention_service.backends.triton.kernels.delta import gated_delta
from attention_service.backends.triton.kernels.heads import (
    finish_heads,
    rope,
    rope_angles,
    store_heads,
)
from attention_service.backends.triton.kernels.indexer import choose_keys
from attention_service.backends.triton.kernels.latent_attention import LatentAttentionKernel
from attention_service.backends.triton.kernels.matmul import project
from attention_service.backends.triton.kernels.norms import add_norm, rms_norm
from attention_service.backends.triton.kernels.past import compressed_attention, pool, remember
from attention_service.backends.triton.kernels.router import route
from attention_service.backends.triton.kernels.splits import NO_WINDOW
from attention_service.backends.triton.kernels.streams import mix, sinkhorn
from attention_service.batch import Limits
from attention_service.ops import (
    UNGROUPED,
    Activation,
    Grouping,
    Heads,
    Norm,
    Past,
    Routing,
    Update,
    Weights,
)


def has_tensor_memory(major_capability: int) -> bool:
    """Whether Triton keeps a product's sums there, as on a B200, and not in registers."""
    return major_capability in (10, 11)


class TritonOps(PanelOps):
    def __init__(self, device: torch.device, limits: Limits) -> None:
        super().__init__(device, limits)
        on_gpu = device.type == "cuda"
        self.processors = (
            torch.cuda.get_device_properties(device).multi_processor_count if on_gpu else 1
        )
        self.has_tensor_memory = on_gpu and has_tensor_memory(
            torch.cuda.get_device_capability(device)[0]
        )

    def project(self, x: Tensor, *matrices: Weights) -> list[Tensor]:
        return project(x, matrices)

    def project_heads(self, x: Tensor, stack: Weights) -> Tensor:
        return project(x, [stack])[0]

    def rms_norm(self, x: Tensor, vector: Tensor, epsilon: float) -> Tensor:
        return rms_norm(x, Norm(vector, epsilon))

    def gated_norm(self, x: Tensor, norm: Norm, gate: Tensor) -> Tensor:
        return rms_norm(x, norm, gate)

    def add_norm(
        self, x: Tensor, update: Update, norms: Sequence[Norm], scale: float, stream_scale: float
    ) -> tuple[Tensor, list[Tensor]]:
        return add_norm(x, update, norms, scale, stream_scale)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return soft_cap(x, cap)

    def activate(
        self,
        activation: Activation,
        gate: Tensor,
        up: Tensor,
        limits: tuple[float, float] = (0.0, 0.0),
    ) -> Tensor:
        return activate(activation, gate, up, limits)

    def rope_angles(self, frequencies: Tensor, magnitude: float, lag: int = 0) -> Tensor:
        return rope_angles(self.step.positions, frequencies, magnitude, lag)

    def rope(self, x: Tensor, angles: Tensor, head_dim: int, adjacent: bool) -> Tensor:
        return rope(x, angles, head_dim, adjacent)

    def mix(self, x: Tensor, weights: Tensor | None, streams: int) -> Tensor:
        return mix(x, weights, streams)

    def sinkhorn(
        self, logits: Tensor, streams: int, iterations: int, epsilon: float
    ) -> list[Tensor]:
        return sinkhorn(logits, streams, iterations, epsilon)

    def remember(self, rows: Past) -> None:
        remember(rows, self.step.states)

    def pool(
        self, values: Past, logits: Past | None, biases: Tensor | None, ratio: int, overlaps: bool
    ) -> Tensor:
        return pool(values, logits, biases, ratio, overlaps, self.step.states)

    def compressed_attention(
        self,
        q: Tensor,
        recent: Past,
        entries: Slots | None,
        chosen: Tensor | None,
        scale: float,
        sinks: Tensor,
    ) -> Tensor:
        dot = tl.float32 if self.limits.kv_type == "f32" else tl.float16
        return compressed_attention(q, recent, entries, chosen, scale, sinks, self.step, dot)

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
        step = self.step.for_window(window)
        return GroupedAttention(
            q=finish_heads(q, [k, v], cache, step.slots),
            cache=cache,
            scale=scale,
            step=step,
            window=window or NO_WINDOW,
            gate=None if gate is None else gate.contiguous(),
            sinks=sinks,
            chosen=chosen,
            grouping=grouping,
        ).run(self.processors)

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
        turned = None
        if rotary_q and rotary_k:
            turned = finish_heads(rotary_q, [latent, rotary_k], cache, self.step.slots)
        else:
            store_heads(latent, cache[0], self.step.slots)
        return LatentAttentionKernel(
            q=q.contiguous(),
            rotary_q=turned,
            cache=cache,
            scale=scale,
            step=self.step,
            chosen=chosen,
            has_tensor_memory=self.has_tensor_memory,
            grouping=grouping,
        ).run(self.processors)

    def choose_keys(self, q: Heads, k: Heads, weights: Tensor, cache: Slots, top_k: int) -> Tensor:
        queries = finish_heads(q, [k], [cache], self.step.slots)
        return choose_keys(
            queries, weights.contiguous(), cache, self.step, top_k, UNGROUPED, self.processors
        )

    def choose_entries(
        self, q: Tensor, weights: Tensor | None, entries: Slots, top_k: int
    ) -> Tensor:
        weights = None if weights is None else weights.contiguous()
        grouping = Grouping(entries.ratio)
        return choose_keys(
            q.contiguous(), weights, entries, self.step, top_k, grouping, self.processors
        )

    def choose_blocks(self, q: Heads, k: Heads, cache: Slots, top_k: int, block: int) -> Tensor:
        queries = finish_heads(q, [k], [cache], self.step.slots)
        grouping = Grouping(block, keeps_own=True, choosers=queries.shape[1] // cache.size)
        return choose_keys(queries, None, cache, self.step, top_k, grouping, self.processors)

    def gated_delta(
        self, q: Tensor, k: Tensor, v: Tensor, decays: Tensor, rates: Tensor, recurrence: Recurrence
    ) -> Tensor:
        return gated_delta(recurrence, q, k, v, decays, rates, self.step.states)

    def route(
        self, hidden: Tensor, logits: Tensor, router: LoadedRouter, logit_bias: Tensor | None = None
    ) -> tuple[Tensor, Routing]:
        return route(hidden, logits, logit_bias, *router)

    def __str__(self) -> str:
        return "Triton kernels"
