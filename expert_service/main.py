"""`moesplit expert`."""

import logging
import secrets
import socket
import threading
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from expert_service import metrics, server
from expert_service.loader import ExpertLoader
from expert_service.store import ExpertStore
from moesplit import _kernels
from moesplit.errors import MoesplitError
from moesplit.host import memory_budget, process, system
from moesplit.host.cpu import Cpu
from moesplit.hub.resolve import resolve_model
from moesplit.net.address import Address
from moesplit.net.grpc_server import Server
from moesplit.net.metrics_server import Probes, serving_probes
from moesplit.net.security import Security
from moesplit.net.sockets import accepting
from moesplit.sizes import show_size
from moesplit.v1 import experts_pb2 as pb
from moesplit.weights.checkpoint import Checkpoint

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


def run(
    model: str,
    listen: Address,
    stream_listen: Address | None,
    name: str | None,
    numa_node: int | None,
    threads: int | None,
    layers: range | None,
    memory: int | None,
    weight: float,
    metrics_listen: Address | None,
    drain_wait: float,
    **credentials: str | None,
) -> None:
    security, listen = Security(**credentials), listen.claim()
    memory = _budget(memory, None if numa_node is None else _bind(numa_node))
    if stream_listen is None:
        stream_listen = (
            Address(path=f"{listen.path}.stream") if listen.path else Address(listen.host)
        )
    with ExitStack() as cleanup:
        with listen.listen():  # so that the two cannot be given the same free port
            listener = cleanup.enter_context(stream_listen.listen("--stream-listen"))
        stream_listen = stream_listen.bound_to(listener)
        if stream_listen.path:
            cleanup.callback(Path(stream_listen.path).unlink, missing_ok=True)

        checkpoint = Checkpoint.open_supported(
            resolve_model(model, False, layers), lazily=bool(layers)
        )
        cpu = Cpu.start(threads)
        store = ExpertStore(checkpoint, cpu, layers)
        loader = ExpertLoader(store, memory_budget.room_for_experts(memory, store.hidden_size))
        # Clients know this host by the name that they used for the first listener.
        same_host = stream_listen.is_wildcard or (listen.host and stream_listen.host == listen.host)
        description = pb.DescribeResponse(
            name=name or f"{socket.gethostname()}:{listen.path or listen.port}",
            architecture=checkpoint.architecture,
            layers=store.descriptions,
            stream_address=f":{stream_listen.port}" if same_host else str(stream_listen),
            instruction_set=cpu.isa,
            threads=cpu.threads,
            instance_id=secrets.token_hex(8),
            capacity=pb.Capacity(
                memory_bytes=loader.memory_bytes, weight=weight, expert_bytes=loader.expert_bytes
            ),
        )
        del checkpoint  # with its vocabulary, which a node has no use for

        service = server.ExpertService(store, loader, cpu, description)
        main = Server(
            [listen],
            server.SERVICE,
            security,
            service.grpcio_calls,
            service.max_grpcio_bytes,
            service.arrivals,
        )
        if listen.is_loopback:  # or it has been said already
            security.warn_if_open(stream_listen)
        service.add_to(main.grpc)
        main.set_healthy(True)
        serve = partial(service.serve_thin, security, security.server_context(stream_listen))
        probes = Probes(
            lambda: "the node is draining" if loader.draining else loader.problem,
            partial(metrics.collect, store, loader, service),
        )
        cleanup.enter_context(accepting(listener, service.thin_seats, serve))
        cleanup.enter_context(serving_probes(metrics_listen, probes))
        cleanup.enter_context(main.running())
        stopping = threading.Event()
        process.drain_on_sigterm(stopping.set)
        log.info(
            "listening on %s and %s: room for %s of the %s of experts in layers %d-%d, %s",
            listen,
            stream_listen,
            show_size(
                min(loader.memory_bytes, all_bytes := sum(loader.expert_bytes) * store.expert_count)
            ),
            show_size(all_bytes),
            store.layers[0],
            store.layers[-1],
            cpu,
        )
        while not stopping.wait(_HEALTH_S):
            main.set_healthy(not loader.problem)
        loader.draining = True
        main.set_healthy(False)
        _drain(loader, store, drain_wait)
