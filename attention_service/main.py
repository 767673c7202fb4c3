"""`moesplit attention`."""

import logging
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from attention_service.api.description import file_type, model_info
from attention_service.api.health import Health
from attention_service.api.metrics import metrics_of
from attention_service.api.service import SERVICE, InferenceService
from attention_service.backends import choose_device
from attention_service.backends.base import Device
from attention_service.batch import Limits
from attention_service.engine.engine import MAX_REQUESTS, Engine
from attention_service.engine.generation import GenerationSettings
from attention_service.fleet.fleet import Fleet
from attention_service.fleet.membership import Membership
from attention_service.images.vision import NoVision, Vision, missing_extra
from attention_service.memory.footprint import ModelFootprint
from attention_service.models.opening import OpenModel, open_model
from attention_service.runner.fitting import Fit, fit
from attention_service.runner.loading import ExpertsWanted, LoadedModel, load
from attention_service.runner.tactics import TacticalRunner
from attention_service.sampling.constraints import Grammars
from attention_service.sampling.settings import Sampling
from attention_service.scheduling.block_drafts import BlockDrafter
from attention_service.scheduling.costs import Costs
from attention_service.scheduling.disk_prefixes import DiskPrefixes
from attention_service.scheduling.disk_threads import DiskThreads
from attention_service.scheduling.drafts import MODEL, NGRAM, SOURCES
from attention_service.scheduling.pages import PagePool
from attention_service.scheduling.scheduler import Scheduler
from attention_service.scheduling.snapshots import max_running
from attention_service.scheduling.windows import WindowPool
from attention_service.text.tokenizer import Tokenizer
from moesplit._kernels import PAGE_TOKENS
from moesplit.config.groups import EngineConfig
from moesplit.config.services import AttentionConfig
from moesplit.host import process
from moesplit.host.disk_cache import VERSION, DiskCache
from moesplit.hub.resolve import resolve_model
from moesplit.net.address import Address
from moesplit.net.grpc_server import Server
from moesplit.net.metrics_server import Probes, serving_probes
from moesplit.net.security import Security
from moesplit.net.source_service import SourceService
from moesplit.sizes import show_size
from moesplit.text.pre_tokenizers import pre_tokenizer_of
from moesplit.v1.inference_pb2_grpc import add_InferenceServicer_to_server
from moesplit.v1.source_pb2_grpc import add_SourceServicer_to_server
from moesplit.weights.checkpoint import Checkpoint
from moesplit.weights.expert_bytes import FileExperts
from moesplit.weights.expert_layers import ExpertLayer
from moesplit.weights.fingerprints import remember_contents
from moesplit.weights.model_file import ModelFile
from moesplit.weights.projector import KINDS
from moesplit.wire.request_limits import MAX_REQUEST_BYTES

log = logging.getLogger(__name__)

_IDLE_S = 30  # clients log each time that their idle connection is closed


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


def _load(
    checkpoint: Checkpoint, device: Device, sizes: Fit, fleet: Fleet, tune_s: float
) -> tuple[LoadedModel, Fit]:
    """With the sizes that it was loaded for."""
    wanted = None
    if sizes.experts:
        wanted = ExpertsWanted(sizes.experts, fleet, lambda: sizes.without_experts().limits)
    loaded = load(checkpoint, device, sizes.limits, fleet, tune_s, wanted)
    return loaded, sizes.without_experts() if loaded.experts_problem else sizes


def _scheduler(
    loaded: LoadedModel,
    costs: Costs,
    config: EngineConfig,
    files: list[ModelFile],
    fleet: Fleet,
    has_block: bool,
    cleanup: ExitStack,
) -> Scheduler:
    limits = loaded.limits
    memory = loaded.backend.memory()
    windows = WindowPool(limits, memory.windows.copy) if limits.window_pages else None
    disk = None
    if config.disk.cache_dir:
        folder = Path(config.disk.cache_dir).expanduser() / f"prefixes-v{VERSION}"
        cache = DiskCache(folder, config.disk.cache_size)
        sizes = show_size(cache.limit_bytes), cache.folder, show_size(cache.size_bytes)
        log.info("keeping up to %s of prefixes in %s, which has %s", *sizes)
        threads = DiskThreads(cache)
        cleanup.callback(threads.close)
        own = b"".join(file.fingerprint() for file in files)
        disk = DiskPrefixes(threads, memory, windows, lambda: own + fleet.fingerprint())
    pages = PagePool(limits.pages, memory.pages.copy)
    block = None
    if has_block:
        is_forced = config.draft == MODEL
        draft = loaded.runner.draft
        block = BlockDrafter(draft, fleet.block_problem, costs, config.draft_tokens, is_forced)
        log.info("drafting with the model's prediction block, wherever the nodes hold it")
    scheduler = Scheduler(limits, pages, costs, config.step_time, windows, disk, block)
    flag = f"--draft is {config.draft}" if config.draft_tokens else "--draft-tokens is 0"
    scheduler.drafting.unused = {each: flag for each in SOURCES if not config.drafts_from(each)}
    return scheduler


def _vision(
    model: OpenModel, device: Device, config: AttentionConfig, cleanup: ExitStack
) -> Vision | NoVision:
    if not model.projector:
        if model.checkpoint.architecture in KINDS:
            log.info("taking text only, since %s", model.image_problem)
        return NoVision(model.image_problem)
    most_tokens = config.offer.image_tokens
    vision = Vision(model.projector, most_tokens, device.name, config.threads)
    cleanup.callback(vision.encoder.close)
    log.info("taking images, with the encoder in %s", model.projector.path)
    return vision


def _source(architecture: str, experts: FileExperts, fleet: Fleet, engine: Engine) -> SourceService:
    return SourceService(
        architecture,
        experts.descriptions,
        lambda layer, expert, span, _: experts.read(layer, expert, span),
        fleet.join,
        is_busy=lambda: engine.requests > 0 and not fleet.problem(),
    )


def run(config: AttentionConfig) -> None:
    security = config.credentials.load()
    listen = config.listen.claim()
    server = _grpc_server(listen, security)

    path = resolve_model(config.model, holds_experts=False)
    offer = config.offer
    wants_block = config.engine.drafts_from(MODEL)
    model = open_model(path, wants_block, offer.mmproj, missing_extra(), offer.image_tokens)
    checkpoint = model.checkpoint
    footprint = model.footprint
    has_block = checkpoint.prediction_layer is not None
    if config.engine.draft == MODEL and not has_block:
        log.warning("there are no drafts, since the model has no prediction block")
    pre_tokenizer_of(checkpoint)  # refuses an unknown one before any node starts to load
    sampling = Sampling.defaults(checkpoint, config.sampling)
    device = choose_device(
        config.engine.backend, config.engine.device, config.threads, config.engine.plain_ops or ()
    )
    beside_nodes = Membership(config.experts or ()).names_this_host()
    sizes = fit(checkpoint, footprint, device, config.engine.cache, beside_nodes)

    with ExitStack() as cleanup:
        fleet = Fleet(checkpoint, config.experts or (), config.fleet, security, config.accept_nodes)
        cleanup.callback(fleet.close)
        fleet.is_needed = not (sizes.experts and sizes.experts.holds_all)
        fleet.start()  # the nodes load while this service does

        files = remember_contents(checkpoint, checkpoint.tensors)
        tokenizer = Tokenizer(checkpoint)
        loaded, sizes = _load(checkpoint, device, sizes, fleet, config.engine.tune_time)
        runner = loaded.runner
        cleanup.callback(runner.close)
        fleet.is_needed = loaded.needs_nodes
        limits = loaded.limits
        kv_tokens = limits.pages * PAGE_TOKENS
        vision = _vision(model, device, config, cleanup)
        has_forks = limits.states or limits.window_pages
        settings = GenerationSettings(
            tokenizer,
            limits.context,
            sampling,
            Grammars(tokenizer),
            config.engine.draft_tokens * config.engine.drafts_from(NGRAM),
            boundaries=frozenset(tokenizer.control_ids.values() if has_forks else ()),
            max_output_tokens=config.offer.max_output_tokens,
            vision=vision,
            step_tokens=limits.step_tokens,
        )
        architecture = checkpoint.architecture
        layers = [ExpertLayer.find(checkpoint, index) for index in checkpoint.moe_layers]
        experts = FileExperts(layers, checkpoint.files)
        info = model_info(checkpoint, settings, kv_tokens, experts.descriptions, config.offer.alias)
        kind = file_type(checkpoint, experts.descriptions)
        del checkpoint, model  # with its list of merges

        scheduler = _scheduler(loaded, sizes.costs, config.engine, files, fleet, has_block, cleanup)
        steps = TacticalRunner(
            runner, fleet, limits, sizes.costs, config.engine.overlap, device.is_host
        )
        engine = Engine(steps, scheduler, fleet.outage, config.recovery_wait, fleet.spent_ns)
        health = Health(engine, fleet, settings, files, server.set_healthy)
        service = InferenceService(engine, fleet, settings, info, kind, loaded, health)

        def on_fleet_change() -> None:
            health.update()
            if fleet.failure:
                engine.abort(fleet.failure)

        def drain() -> None:
            engine.drain(config.operations.drain_wait)
            fleet.wake()

        add_InferenceServicer_to_server(service, server.grpc)
        add_SourceServicer_to_server(_source(architecture, experts, fleet, engine), server.grpc)
        probes = Probes(
            health.problem, partial(metrics_of, engine, steps, fleet, loaded.experts_status, vision)
        )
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
            show_size(footprint.cache_bytes(limits.pages, limits.step_tokens, limits.kv_type)),
            limits.kv_type,
            sampling,
        )
        _log_states(limits, footprint, config.engine.cache.state_memory)
        fleet.on_change = on_fleet_change
        fleet.wake()
        process.drain_on_sigterm(drain, config.operations.drain_wait)
        health.start()
        cleanup.callback(health.stop)
        loaded.backend.adopt_thread()
        engine.run()
        time.sleep(0.2)  # for the last responses to leave
