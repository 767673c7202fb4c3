"""`moesplit expert`."""

import logging
import os
import secrets
import socket
import sys
import threading
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from expert_service import metrics, sharing
from expert_service.announcer import announce
from expert_service.fetched_store import FetchedStore, claim_cache, first_manifest
from expert_service.file_store import FileStore
from expert_service.loader import ExpertLoader
from expert_service.server import ExpertService
from expert_service.source_client import SourceClient
from expert_service.store import ExpertStore
from moesplit import _kernels
from moesplit.config.services import ExpertConfig
from moesplit.conversion.cache import cache_folder
from moesplit.errors import InvalidRequest, MoesplitError
from moesplit.host import memory_budget, process, system
from moesplit.host.cores import own_cores
from moesplit.host.cpu import Cpu
from moesplit.host.process import Condition
from moesplit.hub.resolve import resolve_model
from moesplit.net.address import Address
from moesplit.net.metrics_server import Probes, serving_probes
from moesplit.net.security import Security
from moesplit.net.sockets import accepting
from moesplit.net.source_service import SourceService
from moesplit.release import RELEASE
from moesplit.sizes import show_size
from moesplit.v1 import experts_pb2 as pb
from moesplit.v1.source_pb2_grpc import add_SourceServicer_to_server
from moesplit.weights.checkpoint import Checkpoint
from moesplit.weights.prediction_block import with_prediction_block

log = logging.getLogger(__name__)

_HEALTH_S = 0.4


def _bind(numa_node: int) -> int:
    """For this thread and all that it starts. Returns the NUMA node's memory."""
    nodes = system.numa_nodes()
    if numa_node not in nodes:
        raise MoesplitError(f"--numa-node {numa_node} is not one of this machine's: {list(nodes)}")
    system.pin_thread(sorted(nodes[numa_node].cpus))
    if not _kernels.bind_memory(numa_node):
        log.warning("cannot bind memory to NUMA node %d, so only the cores are bound", numa_node)
    return nodes[numa_node].memory_bytes


def _budget(memory: int | None, machine_bytes: int | None) -> int:
    limit = memory_budget.most_memory(machine_bytes)
    if memory and memory > limit:
        log.warning(
            "--memory is more than the %s that this process may use, so it is lowered",
            show_size(limit),
        )
    return memory if memory and memory <= limit else memory_budget.usual_budget(machine_bytes)


def _drain(loader: ExpertLoader, store: ExpertStore, wait_s: float) -> None:
    log.info("draining: waiting up to %g s for %d clients to move on", wait_s, loader.clients)
    deadline = time.monotonic() + wait_s
    while (loader.clients or store.native.running) and time.monotonic() < deadline:
        time.sleep(0.02)
    time.sleep(0.05)  # for a last reply to leave


def _default_stream_address(listen: Address) -> Address:
    return Address(path=f"{listen.path}.stream") if listen.path else Address(listen.host)


def _advertised(stream_listen: Address, listen: Address) -> str:
    """Without a host where it can be: clients know this one by the name that they used."""
    same_host = stream_listen.is_wildcard or (listen.host and stream_listen.host == listen.host)
    return f":{stream_listen.port}" if same_host else str(stream_listen)


def _open_store(
    config: ExpertConfig, name: str, security: Security, cleanup: ExitStack
) -> tuple[ExpertStore, Cpu]:
    if config.from_ is None:
        assert config.model
        path = resolve_model(config.model, holds_experts=False, layers=config.layers)
        checkpoint = Checkpoint.open_supported(path, lazily=bool(config.layers))
        try:
            if not config.layers or checkpoint.layers[-1] in config.layers:
                checkpoint = with_prediction_block(checkpoint) or checkpoint
        except MoesplitError as error:
            log.warning("the prediction block is left out: %s", error)
        cpu = Cpu.start(config.threads)
        return FileStore(checkpoint, cpu, config.layers), cpu
    root = Path(config.disk.cache_dir or cache_folder()).expanduser()
    disk, lock = claim_cache(root, name, config.from_, config.disk.cache_size)
    cleanup.callback(lock.release)
    log.info("keeping up to %s of experts in %s", show_size(disk.limit_bytes), disk.folder)
    source = SourceClient(config.from_, security)
    cleanup.callback(source.close)
    manifest = first_manifest(source, disk)
    cpu = Cpu.start(config.threads)
    return FetchedStore(source, manifest, disk, cpu, config.layers), cpu


def _source_service(store: ExpertStore) -> SourceService:
    def join(address: Address, instance_id: str, hops: int) -> None:
        if not isinstance(store, FetchedStore):
            raise InvalidRequest("its source is a node that knows no attention service")
        store.source.join(address, instance_id, hops + 1)

    return SourceService(store.architecture, store.descriptions, store.read, join, store.is_busy)


def run(config: ExpertConfig) -> None:
    if _serve(config):
        log.warning("starting again, since the source now has another model")
        os.execv(sys.executable, sys.orig_argv)


def _serve(config: ExpertConfig) -> bool:
    """Says whether the node should start again."""
    security = config.credentials.load()
    listen = config.listen.claim()
    numa_bytes = None if config.numa_node is None else _bind(config.numa_node)
    memory = _budget(config.capacity.memory, numa_bytes)
    stream_listen = config.stream_listen or _default_stream_address(listen)
    with ExitStack() as cleanup:
        with listen.listen():  # so that the two cannot be given the same free port
            listener = cleanup.enter_context(stream_listen.listen("--stream-listen"))
        stream_listen = stream_listen.bound_to(listener)
        if stream_listen.path:
            cleanup.callback(Path(stream_listen.path).unlink, missing_ok=True)

        name = config.name or f"{socket.gethostname()}:{listen.path or listen.port}"
        store, cpu = _open_store(config, name, security, cleanup)
        room = memory_budget.room_for_experts(memory, store.hidden_size)
        loader = ExpertLoader(store, room, config.capacity.weight)
        share_path = sharing.socket_path(listen, config.share_folder)
        offer = sharing.offering(share_path, store.caches, loader.between_loads)
        description = pb.DescribeResponse(
            name=name,
            architecture=store.architecture,
            layers=store.descriptions,
            stream_address=_advertised(stream_listen, listen),
            instruction_set=cpu.isa,
            threads=cpu.threads,
            instance_id=secrets.token_hex(8),
            capacity=pb.Capacity(
                memory_bytes=loader.memory_bytes,
                weight=loader.weight,
                weight_is_measured=config.capacity.weight is None,
                expert_bytes=loader.expert_bytes,
            ),
            cores=own_cores(),
            release=RELEASE,
            sharing=cleanup.enter_context(offer),
        )

        service = ExpertService(store, loader, cpu, description)
        server = service.grpcio_server(listen, security)
        add_SourceServicer_to_server(_source_service(store), server.grpc)
        if listen.is_loopback:  # or it has been said already
            security.warn_if_open(stream_listen)
        server.set_healthy(True)
        serve = partial(service.serve_thin, security, stream_listen)
        probes = Probes(
            lambda: "the node is draining" if loader.draining else loader.problem,
            partial(metrics.collect, store, loader, service),
        )
        cleanup.enter_context(accepting(listener, service.thin_limiter, serve))
        cleanup.enter_context(serving_probes(config.operations.metrics_listen, probes))
        cleanup.enter_context(server.running())
        stopping = threading.Event()
        process.drain_on_sigterm(stopping.set, config.operations.drain_wait)
        all_bytes = sum(loader.expert_bytes) * store.expert_count
        log.info(
            "listening on %s and %s: room for %s of the %s of experts in layers %d-%d, %s",
            listen,
            stream_listen,
            show_size(min(loader.memory_bytes, all_bytes)),
            show_size(all_bytes),
            store.layers[0],
            store.layers[-1],
            cpu,
        )
        is_outdated = threading.Event()
        if isinstance(store, FetchedStore):
            work = partial(
                announce, store, loader, listen, description.instance_id, is_outdated.set
            )
            process.vital_thread("announcer", work).start()
        while not stopping.wait(_HEALTH_S):
            if is_outdated.is_set():
                return True
            server.set_healthy(not loader.problem)
            process.report(Condition.FILE_CHANGED if store.problem else Condition.RUNNING)
        loader.draining = True
        server.set_healthy(False)
        _drain(loader, store, config.operations.drain_wait)
    return False
