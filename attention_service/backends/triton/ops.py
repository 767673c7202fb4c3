"""The torch ops, with Triton kernels in place of the hot ones. The rest are torch's own."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attention_service.backends.torch.cache import Slots
from attention_service.backends.torch.ops import LoadedRouter
from attention_service.backends.torch.panels import PanelOps
from attention_service.backends.torch.states import Recurrence
from attention_service.backends.triton.kernels.activations import activate, soft_cap
from attention_service.backends.triton.kernels.attention import GroupedAttention
from attention_service.backends.triton.kernels.delta import gated_delta
from attention_service.backends.triton.kernels.heads import finish_heads, rope_angles
from attention_service.backends.triton.kernels.indexer import choose_keys
from attention_service.backends.triton.kernels.latent_attention import LatentAttentionKernel
from attention_service.backends.triton.kernels.matmul import project
from attention_service.backends.triton.kernels.norms import add_norm, rms_norm
from attention_service.backends.triton.kernels.router import route
from attention_service.backends.triton.kernels.splits import NO_WINDOW
from attention_service.batch import Limits
from attention_service.ops import Activation, Heads, Norm, Routing, Update, Weights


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

    def activate(self, activation: Activation, gate: Tensor, up: Tensor) -> Tensor:
        return activate(activation, gate, up)

    def rope_angles(self, frequencies: Tensor, magnitude: float) -> Tensor:
        return rope_angles(self.step.positions, frequencies, magnitude)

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
        step = self.step.for_window(window)
        return GroupedAttention(
            q=finish_heads(q, [k, v], cache, step.slots),
            cache=cache,
            scale=scale,
            step=step,
            window=window or NO_WINDOW,
            gate=None if gate is None else gate.contiguous(),
            sinks=sinks,
        ).run(self.processors)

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
        return LatentAttentionKernel(
            q=q.contiguous(),
            rotary_q=finish_heads(rotary_q, [latent, rotary_k], cache, self.step.slots),
            cache=cache,
            scale=scale,
            step=self.step,
            chosen=chosen,
            has_tensor_memory=self.has_tensor_memory,
            top_k=0 if chosen is None else chosen.shape[1],
        ).run(self.processors)

    def choose_keys(self, q: Heads, k: Heads, weights: Tensor, cache: Slots, top_k: int) -> Tensor:
        queries = finish_heads(q, [k], [cache], self.step.slots)
        return choose_keys(queries, weights.contiguous(), cache, self.step, top_k, self.processors)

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
