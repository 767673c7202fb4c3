"""What experts take of a device's memory."""

from collections import Counter
from dataclasses import dataclass, replace

from attention_service.memory.sizing import DeviceMemory
from attention_service.scheduling.costs import Costs
from moesplit.weights.checkpoint import Checkpoint
from moesplit.weights.expert_layers import ExpertLayer

LEAST_STREAMED_TOKENS = 32  # of one sequence, in a step
_MOST_BUFFER_BYTES = 256 << 20


@dataclass(frozen=True, slots=True)
class ExpertSizes:
    by_layer: tuple[int, ...]  # the bytes of one expert
    experts: int  # in a layer
    bias_bytes: int  # of all experts, which stay on the device
    token_bytes: int  # of the products, for each token of a step

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "ExpertSizes":
        layers = [ExpertLayer.find(checkpoint, index) for index in checkpoint.moe_layers]
        experts, _, hidden = layers[0].up.shape
        width = max(layer.up.shape[1] for layer in layers)
        return cls(
            tuple(layer.expert_bytes for layer in layers),
            experts,
            sum(4 * experts * bias.shape[1] for layer in layers for bias in layer.biases),
            2 * checkpoint.top_k * (hidden + width),
        )

    @property
    def total_bytes(self) -> int:
        return sum(self.by_layer) * self.experts

    def slots(self, cache_bytes: int) -> dict[int, int]:
        """By the size of an expert. Each size gets room for the same share of its experts."""
        cache_bytes = min(cache_bytes, self.total_bytes)
        return {
            size: layers * self.experts * cache_bytes // self.total_bytes
            for size, layers in Counter(self.by_layer).items()
        }

    @property
    def buffer_bytes(self) -> int:
        """Of one buffer. Two hold a layer, so its copy can run through the attention before it."""
        largest = max(self.by_layer)
        return largest * max(1, min(self.experts // 2, _MOST_BUFFER_BYTES // largest))


@dataclass(frozen=True, slots=True)
class ExpertMemory:
    sizes: ExpertSizes
    slots: dict[int, int]
    streaming: str  # as --stream-experts
    step_tokens: int | None = None  # if not the usual number for the memory

    @classmethod
    def within(cls, sizes: ExpertSizes, cache_bytes: int, streaming: str) -> "ExpertMemory":
        holds_all = cache_bytes >= sizes.total_bytes
        return cls(sizes, sizes.slots(cache_bytes), "never" if holds_all else streaming)

    @property
    def cache_bytes(self) -> int:
        return sum(size * count for size, count in self.slots.items())

    @property
    def share(self) -> float:
        """Of the experts, that the cache has room for."""
        return self.cache_bytes / self.sizes.total_bytes

    @property
    def holds_all(self) -> bool:
        return self.cache_bytes == self.sizes.total_bytes

    @property
    def buffer_bytes(self) -> int:
        """Of both."""
        return 0 if self.streaming == "never" else 2 * self.sizes.buffer_bytes

    def taken_from(self, memory: DeviceMemory) -> DeviceMemory:
        held = self.cache_bytes + self.buffer_bytes + self.sizes.bias_bytes
        return replace(
            memory,
            expert_bytes=held,
            expert_token_bytes=self.sizes.token_bytes,
            streamed_tokens=self.step_tokens,
        )

    def applied_to(self, costs: Costs) -> Costs:
        return costs.with_device_experts(self.share, streams=self.buffer_bytes > 0)
