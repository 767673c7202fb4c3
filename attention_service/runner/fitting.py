"""Divides a device's memory at the start, and logs what did not fit."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

from attention_service.backends.base import Device
from attention_service.batch import Limits
from attention_service.memory.division import Divider, Division, nodes_alone
from attention_service.memory.expert_memory import LEAST_STREAMED_TOKENS, ExpertMemory, ExpertSizes
from attention_service.memory.footprint import ModelFootprint
from attention_service.memory.sizing import (
    DeviceMemory,
    costs_of,
    expert_bytes,
    host_bytes,
)
from attention_service.runner.loading import KernelDevice
from attention_service.scheduling.costs import Costs
from moesplit.config.groups import CacheConfig
from moesplit.config.parse import AUTO
from moesplit.sizes import show_size
from moesplit.weights.checkpoint import Checkpoint

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Fit:
    limits: Limits
    costs: Costs
    experts: ExpertMemory | None  # on the device
    without_experts: Callable[[], "Fit"]  # for a device that turns out unable to run them


def _log_shortfalls(divider: Divider, division: Division, limits: Limits) -> None:
    config = division.config
    experts = division.experts
    if divider.is_fast and config.device_experts and not experts:
        log.warning("the nodes compute all experts, since the context leaves the GPU no room")
    if experts and experts.buffer_bytes and limits.step_tokens < LEAST_STREAMED_TOKENS:
        log.warning("no step streams, since --chunk-tokens is under %d", LEAST_STREAMED_TOKENS)
    if limits.context < divider.trained_context and not (config.context or config.kv_tokens):
        longer = divider.alternatives(config, limits.context)
        log.warning(
            "the context is %d tokens, not the model's own %d, since no more fit in %s%s%s",
            limits.context,
            divider.trained_context,
            show_size(division.memory.device_bytes),
            " beside the experts" if experts else "",
            "".join(f"; {flag} would give {tokens}" for flag, tokens in longer.items()),
        )
    if division.memory.is_shared and (config.kv_tokens or 0) > division.kv_tokens:
        log.warning(
            "--kv-tokens %d is more than the %d that fit, so memory may run out as the cache fills",
            config.kv_tokens,
            division.kv_tokens,
        )


def _fit(divider: Divider, config: CacheConfig) -> Fit:
    division = divider.divide(config)
    limits = division.limits(divider.trained_context)
    _log_shortfalls(divider, division, limits)
    without_experts = cache(partial(_fit, divider, nodes_alone(config)))
    return Fit(limits, division.costs, division.experts, without_experts)


def fit(
    checkpoint: Checkpoint,
    footprint: ModelFootprint,
    device: Device,
    config: CacheConfig,
    beside_nodes: bool,
) -> Fit:
    weight_bytes = device.weight_bytes(footprint)
    free_bytes = device.free_bytes()
    is_shared = free_bytes is None
    if free_bytes is None:
        free_bytes = host_bytes(weight_bytes, expert_bytes(checkpoint) if beside_nodes else 0)
    free_bytes -= footprint.encoder_bytes(on_gpu=not device.is_host)
    divider = Divider(
        ExpertSizes.of(checkpoint),
        DeviceMemory(free_bytes, weight_bytes, footprint, is_shared, config.state_memory),
        costs_of(checkpoint, footprint, on_gpu=not device.is_host),
        checkpoint.size("context_length"),
        is_fast=isinstance(device, KernelDevice) and device.is_fast_at_experts,
    )
    if not isinstance(device, KernelDevice):
        if config.device_experts not in (AUTO, 0) or config.stream_experts == "always":
            log.warning(
                "--device-experts and --stream-experts do nothing, since the native backend leaves "
                "all experts to the nodes; they need a GPU, or --backend torch"
            )
        config = nodes_alone(config)
    return _fit(divider, config)
