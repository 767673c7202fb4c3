"""`moesplit attention`."""

import logging
import time
from contextlib import ExitStack
from functools import partial

from attention_service.api.metrics import metrics_of
from attention_service.api.service import SERVICE, InferenceService, model_info
from attention_service.backends import choose_device
from attention_service.backends.base import Device
from attention_service.batch import Limits
from attention_service.engine.engine import MAX_REQUESTS, Engine
from attention_service.engine.generation import GenerationSettings
from attention_service.fleet.fleet import Fleet
from attention_service.fleet.membership import Membership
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
from attention_service.models import check_model
from attention_service.runner.loading import ExpertsWanted, KernelDevice, load
from attention_service.sampling.constraints import Grammars
from attention_service.sampling.settings import Sampling
from attention_service.scheduling.costs import Costs
from attention_service.scheduling.pages import PagePool
from attention_service.scheduling.scheduler import Scheduler
from attention_service.scheduling.snapshots import max_running
from attention_service.text.tokenizer import Tokenizer
from moesplit._kernels import PAGE_TOKENS
from moesplit.config.groups import CacheConfig
from moesplit.config.services import AttentionConfig
from moesplit.host import process
from moesplit.hub.resolve import resolve_model
from moesplit.net.address import Address
from moesplit.net.grpc_server import Server
from moesplit.net.metrics_server import Probes, serving_probes
from moesplit.net.security import Security
from moesplit.sizes import show_size
from moesplit.text.pre_tokenizers import pre_tokenizer_of
from moesplit.v1.inference_pb2_grpc import add_InferenceServicer_to_server
from moesplit.weights.checkpoint import Checkpoint
from moesplit.wire.request_limits import MAX_REQUEST_BYTES

log = logging.getLogger(__name__)

_IDLE_S = 30  # clients log each time that their idle connection is closed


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


def _fit(
    checkpoint: Checkpoint, footprint: ModelFootprint, device: Device, config: AttentionConfig
) -> tuple[Limits, Costs, ExpertMemory | None]:
    """Sizes the steps and the caches for the device's memory."""
    cache = config.engine.cache
    weight_bytes = device.weight_bytes(footprint)
    free_bytes = device.free_bytes()
    is_shared = free_bytes is None
    beside_nodes = Membership(config.experts).names_this_host()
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
    return limits, costs, experts


def _grpc_server(listen: Address, security: Security) -> Server:
    addresses = [listen]
    if private_path := process.supervisor_socket():
        addresses.append(Address(path=private_path).claim())
    return Server(addresses, SERVICE, security, MAX_REQUESTS, MAX_REQUEST_BYTES, idle_s=_IDLE_S)


def _log_states(limits: Limits, footprint: ModelFootprint, state_memory: int | None) -> None:
    if limits.states:
        log.info(
            "keeping %d recurrent states (%s when full), so the most requests at once are %d",
            limits.states,
            show_size(limits.states * footprint.state_bytes),
            max_running(limits),
        )
    elif state_memory:
        log.warning("--state-memory does nothing, since this model has no recurrent layers")


def run(config: AttentionConfig) -> None:
    security = config.credentials.load()
    listen = config.listen.claim()
    server = _grpc_server(listen, security)

    checkpoint = Checkpoint.open_supported(resolve_model(config.model, holds_experts=False))
    footprint = check_model(checkpoint)
    pre_tokenizer_of(checkpoint)  # refuses an unknown one before any node starts to load
    sampling = Sampling.defaults(checkpoint, config.sampling)
    device = choose_device(
        config.engine.backend, config.engine.device, config.threads, config.engine.plain_ops or ()
    )
    limits, costs, expert_memory = _fit(checkpoint, footprint, device, config)
    kv_tokens = limits.pages * PAGE_TOKENS

    with ExitStack() as cleanup:
        fleet = Fleet(checkpoint, config.experts, config.fleet, security)
        cleanup.callback(fleet.close)
        fleet.start()  # the nodes load while this service does

        tokenizer = Tokenizer(checkpoint)
        settings = GenerationSettings(
            tokenizer,
            limits.context,
            sampling,
            Grammars(tokenizer),
            config.engine.draft_tokens,
            boundaries=frozenset(tokenizer.control_ids.values() if limits.states else ()),
        )
        info = model_info(checkpoint, settings, kv_tokens)
        wanted = ExpertsWanted(expert_memory, fleet) if expert_memory else None
        loaded = load(checkpoint, device, limits, fleet, config.engine.tune_time, wanted)
        runner = loaded.runner
        cleanup.callback(runner.close)
        del checkpoint  # with its list of merges

        pages = PagePool(limits.pages, runner.copy_page)
        scheduler = Scheduler(limits, pages, costs, config.engine.step_time)
        outage = fleet.outage if loaded.needs_nodes else lambda: None
        engine = Engine(runner, scheduler, outage, config.recovery_wait, fleet.spent_ns)
        service = InferenceService(engine, fleet, settings, info, loaded)

        def on_fleet_change() -> None:
            server.set_healthy(not service.problem())
            if fleet.failure:
                engine.abort(fleet.failure)

        def drain() -> None:
            engine.drain(config.operations.drain_wait)
            fleet.wake()

        add_InferenceServicer_to_server(service, server.grpc)
        probes = Probes(service.problem, partial(metrics_of, engine, fleet, loaded.experts_status))
        cleanup.enter_context(serving_probes(config.operations.metrics_listen, probes))
        cleanup.enter_context(server.running())
        log.info(
            "listening on %s: %r on %s, with a context of %d tokens and a KV cache of %d "
            "(%s in %s when full); by default %s",
            listen,
            info.name,
            loaded.backend,
            limits.context,
            kv_tokens,
            show_size(kv_tokens * footprint.token_bytes(limits.kv_type)),
            limits.kv_type,
            sampling,
        )
        _log_states(limits, footprint, config.engine.cache.state_memory)
        fleet.on_change = on_fleet_change
        fleet.wake()
        process.drain_on_sigterm(drain)
        loaded.backend.adopt_thread()
        engine.run()
        time.sleep(0.2)  # for the last responses to leave
