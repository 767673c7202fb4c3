"""`moesplit attention`."""

import logging
import time
from contextlib import ExitStack
from functools import partial
from typing import Any

from attention_service.api.metrics import metrics_of
from attention_service.api.service import SERVICE, InferenceService, model_info
from attention_service.backends import choose_device
from attention_service.backends.base import Device
from attention_service.batch import Limits
from attention_service.engine.engine import MAX_REQUESTS, Engine
from attention_service.engine.generation import GenerationSettings
from attention_service.fleet.fleet import Fleet, Spread
from attention_service.fleet.membership import Membership
from attention_service.memory.footprint import ModelFootprint
from attention_service.memory.sizing import (
    DeviceMemory,
    Wishes,
    alternatives,
    choose_limits,
    costs_of,
    expert_bytes,
    host_bytes,
)
from attention_service.models import check_model
from attention_service.runner.loading import load
from attention_service.sampling.constraints import Grammars
from attention_service.sampling.settings import DEFAULTED, Sampling
from attention_service.scheduling.costs import Costs
from attention_service.scheduling.pages import PagePool
from attention_service.scheduling.scheduler import Scheduler
from attention_service.scheduling.snapshots import places
from attention_service.text.tokenizer import Tokenizer
from moesplit._kernels import PAGE_TOKENS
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


def _fit(
    checkpoint: Checkpoint,
    footprint: ModelFootprint,
    device: Device,
    wishes: Wishes,
    beside_nodes: bool,
) -> tuple[Limits, Costs]:
    weights, free = device.weight_bytes(footprint), device.free_bytes()
    if is_shared := free is None:
        free = host_bytes(weights, expert_bytes(checkpoint) * beside_nodes)
    room = DeviceMemory(free or 0, weights, footprint, is_shared, wishes.state_memory)
    trained = checkpoint.size("context_length")
    costs = costs_of(checkpoint, footprint, on_gpu=not device.is_host)
    limits = choose_limits(room, wishes, costs, trained)
    if limits.context < trained and not (wishes.context or wishes.kv_tokens):
        log.warning(
            "the context is %d tokens, not the model's own %d, since no more fit in %s%s",
            limits.context,
            trained,
            show_size(room.device_bytes),
            "".join(
                f"; {flag} would give {tokens}"
                for flag, tokens in alternatives(checkpoint, room, costs, limits.context).items()
            ),
        )
    return limits, costs


def run(
    model: str,
    listen: Address,
    experts: list[Address | str],
    threads: int | None,
    device: str,
    backend: str,
    plain_ops: list[str] | None,
    tune_time: float,
    context: int | None,
    kv_tokens: int | None,
    kv_type: str,
    state_memory: int | None,
    chunk_tokens: int | None,
    step_time: float,
    draft_tokens: int,
    replicas: int,
    split: str | None,
    wire: str,
    recovery_wait: float,
    metrics_listen: Address | None,
    drain_wait: float,
    **settings: Any,
) -> None:
    defaults = {name: settings.pop(name) for name in DEFAULTED}
    security, spread = Security(**settings), Spread(replicas, split or "experts", wire)
    addresses = [address.claim() for address in (listen, process.supervisor_socket()) if address]
    main = Server(addresses, SERVICE, security, MAX_REQUESTS, MAX_REQUEST_BYTES, idle_s=_IDLE_S)
    checkpoint = Checkpoint.open_supported(resolve_model(model, holds_experts=False))
    footprint = check_model(checkpoint)
    pre_tokenizer_of(checkpoint)  # refuses an unknown one before any node starts to load
    sampling = Sampling.defaults(checkpoint, defaults)
    target = choose_device(backend, device, threads, plain_ops or ())
    wishes = Wishes(context, kv_tokens, kv_type, chunk_tokens, state_memory)
    limits, costs = _fit(
        checkpoint, footprint, target, wishes, Membership(experts).names_this_host()
    )
    kv_tokens = limits.pages * PAGE_TOKENS

    with ExitStack() as cleanup:
        fleet = Fleet(checkpoint, experts, spread, security)
        cleanup.callback(fleet.close)
        fleet.start()  # the nodes load while this service does
        tokenizer = Tokenizer(checkpoint)
        boundaries = frozenset(tokenizer.control_ids.values() if limits.states else ())
        settings = GenerationSettings(
            tokenizer, limits.context, sampling, Grammars(tokenizer), draft_tokens, boundaries
        )
        info = model_info(checkpoint, settings, kv_tokens)
        loaded = load(checkpoint, target, limits, fleet, tune_time)
        runner = loaded.runner
        cleanup.callback(runner.close)
        del checkpoint  # with its list of merges

        scheduler = Scheduler(limits, PagePool(limits.pages, runner.copy_page), costs, step_time)
        engine = Engine(runner, scheduler, fleet.outage, recovery_wait, fleet.spent_ns)
        service = InferenceService(engine, fleet, settings, info, loaded.status)

        def on_change() -> None:
            main.set_healthy(not service.problem())
            if fleet.failure:
                engine.abort(fleet.failure)

        def drain() -> None:
            engine.drain(drain_wait)
            fleet.wake()

        add_InferenceServicer_to_server(service, main.grpc)
        probes = Probes(service.problem, partial(metrics_of, engine, fleet))
        cleanup.enter_context(serving_probes(metrics_listen, probes))
        cleanup.enter_context(main.running())
        log.info(
            "listening on %s: %r on %s, with a context of %d tokens and a KV cache of %d "
            "(%s in %s when full); by default %s",
            addresses[0],
            info.name,
            loaded.backend,
            limits.context,
            kv_tokens,
            show_size(kv_tokens * footprint.token_bytes(kv_type)),
            kv_type,
            sampling,
        )
        if limits.states:
            log.info(
                "keeping %d recurrent states (%s when full), so the most requests at once are %d",
                limits.states,
                show_size(limits.states * footprint.state_bytes),
                places(limits),
            )
        elif state_memory:
            log.warning("--state-memory does nothing, since this model has no recurrent layers")
        fleet.on_change = on_change
        fleet.wake()
        process.drain_on_sigterm(drain)
        loaded.backend.adopt_thread()
        engine.run()
        time.sleep(0.2)  # for the last responses to leave
