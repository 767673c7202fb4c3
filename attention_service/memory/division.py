"""Divides a device's memory among a step, the KV cache and the experts."""

from dataclasses import dataclass, replace

from attention_service.batch import Limits
from attention_service.memory.expert_memory import ExpertMemory, ExpertSizes
from attention_service.memory.sizing import (
    DeviceMemory,
    choose_limits,
    choose_step_tokens,
    host_bytes,
)
from attention_service.scheduling.costs import Costs
from moesplit._kernels import PAGE_TOKENS
from moesplit.config.groups import CacheConfig
from moesplit.config.parse import AUTO
from moesplit.errors import MoesplitError
from moesplit.sizes import show_size

_AGENT_CONTEXT = 32768  # what a coding agent needs, so experts yield to that much
_LEAST_CONTEXT = 8192  # a device that would be left less gets no experts unasked
_LEAST_CACHED = 0.05  # of the experts. Less does more good as room for larger steps
_STEP_UNIT = 512


@dataclass(frozen=True, slots=True)
class Division:
    """`memory` and `costs` are those with the experts."""

    memory: DeviceMemory
    costs: Costs
    experts: ExpertMemory | None
    config: CacheConfig

    @property
    def step_tokens(self) -> int:
        return choose_step_tokens(self.memory, self.config, self.costs)

    @property
    def kv_tokens(self) -> int:
        """As many as fit."""
        return self.memory.kv_tokens(self.step_tokens, self.config.kv_type)

    def kv_bytes(self, tokens: int) -> int:
        pages = -(-tokens // PAGE_TOKENS)
        return self.memory.footprint.cache_bytes(pages, self.step_tokens, self.config.kv_type)

    def limits(self, trained_context: int) -> Limits:
        return choose_limits(self.memory, self.config, self.costs, trained_context)


@dataclass(frozen=True, slots=True)
class Divider:
    sizes: ExpertSizes
    memory: DeviceMemory
    costs: Costs
    trained_context: int
    is_fast: bool  # at experts. Otherwise `auto` leaves them all to the nodes

    def divide(self, config: CacheConfig) -> Division:
        size = config.device_experts
        if size == AUTO and self.is_fast:
            return self._with(self._spare_memory(config), config)
        cache_bytes = size if isinstance(size, int) else 0
        if not cache_bytes and config.stream_experts != "always":
            return self._with(None, config)
        experts = ExpertMemory.within(self.sizes, cache_bytes, config.stream_experts)
        if not (experts.cache_bytes or experts.buffer_bytes):
            raise MoesplitError(
                f"--device-experts {show_size(cache_bytes)} holds no expert, since one takes "
                f"{show_size(max(self.sizes.by_layer))}; give it more, or 0"
            )
        return self._with(experts, config)

    def alternatives(self, config: CacheConfig, context: int) -> dict[str, int]:
        """The flags that would give a longer context than this, with that of each."""
        config = replace(config, context=None, kv_tokens=None)
        divisions = {
            "--kv-type q8": self.divide(replace(config, kv_type="q8")),
            "--device-experts 0": self.divide(nodes_alone(config)),
        }
        if not self.memory.is_shared:
            weights = self.memory.footprint.weight_bytes
            host = replace(
                self.memory,
                device_bytes=host_bytes(weights, 0),
                weight_bytes=weights,
                is_shared=True,
            )
            divisions["--device cpu"] = replace(self, memory=host).divide(nodes_alone(config))
        if not self.divide(config).experts:
            del divisions["--device-experts 0"]
        contexts = {flag: min(d.kv_tokens, self.trained_context) for flag, d in divisions.items()}
        return {flag: tokens for flag, tokens in contexts.items() if tokens > context}

    def _with(self, experts: ExpertMemory | None, config: CacheConfig) -> Division:
        if experts is None:
            return Division(self.memory, self.costs, None, config)
        memory = experts.taken_from(self.memory)
        return Division(memory, experts.applied_to(self.costs), experts, config)

    def _spare_memory(self, config: CacheConfig) -> ExpertMemory | None:
        """What the weights and one context leave."""
        trained = self.trained_context
        asked = config.kv_tokens or config.context
        whole = ExpertMemory.within(self.sizes, self.sizes.total_bytes, config.stream_experts)
        if self._with(whole, config).kv_tokens >= (asked or min(trained, _AGENT_CONTEXT)):
            return whole

        bare = ExpertMemory.within(self.sizes, 0, config.stream_experts)
        fitting = self._with(bare, config).kv_tokens
        capped = max(fitting // 3, min(_AGENT_CONTEXT, fitting * 2 // 3))
        if not asked and capped < min(trained, _LEAST_CONTEXT):
            return None
        tokens = -(-(asked or min(trained, capped)) // PAGE_TOKENS) * PAGE_TOKENS
        usual = self._beside(tokens, bare, config)
        if usual and usual.share >= _LEAST_CACHED:
            return usual
        return self._for_streaming(tokens, bare, config) or usual

    def _beside(self, tokens: int, bare: ExpertMemory, config: CacheConfig) -> ExpertMemory | None:
        """With the cache that so many tokens leave room for, if they fit."""
        division = self._with(bare, config)
        if division.kv_tokens < tokens:
            return None
        spare_bytes = division.kv_bytes(division.kv_tokens) - division.kv_bytes(tokens)
        experts = ExpertMemory.within(self.sizes, spare_bytes, bare.streaming)
        return replace(experts, step_tokens=bare.step_tokens)

    def _for_streaming(
        self, tokens: int, bare: ExpertMemory, config: CacheConfig
    ) -> ExpertMemory | None:
        """With the largest step that fits, unless the nodes alone would get a larger one."""
        if config.chunk_tokens or not bare.buffer_bytes:
            return None
        largest = bare.applied_to(self.costs).full_chunk
        smallest = self._with(None, config).step_tokens
        for step_tokens in range(largest, smallest - 1, -_STEP_UNIT):
            experts = self._beside(tokens, replace(bare, step_tokens=step_tokens), config)
            if experts:
                return experts
        return None


def nodes_alone(config: CacheConfig) -> CacheConfig:
    return replace(config, device_experts=0, stream_experts="never")
