"""Divides a device's memory at the start, and logs what did not fit."""

import logging
from dataclasses import dataclass

from attention_service.backends.base import Device
from attention_service.batch import Limits
from attention_service.memory.expert_memory import ExpertMemory, ExpertSizes, choose_expert_memory
from attention_service.memory.footprint import ModelFootprint
from attention_service.memory.sizing import (
    DeviceMemory,
    alternatives,
    choose_limits,
    costs_of,
    expert_bytes,
    host_bytes,
)
from attention_service.runner.loading import KernelDevice
from attention_service.scheduling.costs import Costs
from moesplit.config.groups import CacheConfig
from moesplit.sizes import show_size
from moesplit.weights.checkpoint import Checkpoint

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Fit:
    limits: Limits
    costs: Costs
    experts: ExpertMemory | None  # on the device


def _expert_memory(
    checkpoint: Checkpoint, device: Device, memory: DeviceMemory, config: CacheConfig, costs: Costs
) -> ExpertMemory | None:
    can_hold = isinstance(device, KernelDevice)
    is_fast = isinstance(device, KernelDevice) and device.is_fast_at_experts
    sizes = ExpertSizes.of(checkpoint)
    trained_context = checkpoint.size("context_length")
    experts = choose_expert_memory(sizes, memory, config, costs, trained_context, is_fast)
    if experts and not can_hold:
        log.warning(
            "--device-experts and --stream-experts do nothing, since the native backend leaves "
            "all experts to the nodes"
        )
    elif not experts and is_fast and config.device_experts:
        log.warning("the nodes compute all experts, since the context leaves the GPU no room")
    return experts if can_hold else None


def fit(
    checkpoint: Checkpoint,
    footprint: ModelFootprint,
    device: Device,
    cache: CacheConfig,
    beside_nodes: bool,
) -> Fit:
    weight_bytes = device.weight_bytes(footprint)
    free_bytes = device.free_bytes()
    is_shared = free_bytes is None
    if free_bytes is None:
        free_bytes = host_bytes(weight_bytes, expert_bytes(checkpoint) if beside_nodes else 0)
    memory = DeviceMemory(free_bytes, weight_bytes, footprint, is_shared, cache.state_memory)
    trained_context = checkpoint.size("context_length")
    costs = costs_of(checkpoint, footprint, on_gpu=not device.is_host)
    experts = _expert_memory(checkpoint, device, memory, cache, costs)
    if experts:
        memory = experts.taken_from(memory)
        costs = experts.applied_to(costs)
    limits = choose_limits(memory, cache, costs, trained_context)
    if limits.context < trained_context and not (cache.context or cache.kv_tokens):
        longer = alternatives(checkpoint, memory, costs, limits.context)
        log.warning(
            "the context is %d tokens, not the model's own %d, since no more fit in %s%s",
            limits.context,
            trained_context,
            show_size(memory.device_bytes),
            "".join(f"; {flag} would give {tokens}" for flag, tokens in longer.items()),
        )
    fitting = memory.kv_tokens(limits.step_tokens, limits.kv_type)
    if is_shared and cache.kv_tokens and cache.kv_tokens > fitting:
        log.warning(
            "--kv-tokens %d is more than the %d that fit, so memory may run out as the cache fills",
            cache.kv_tokens,
            fitting,
        )
    return Fit(limits, costs, experts)
