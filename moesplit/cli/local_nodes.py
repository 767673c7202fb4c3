"""The expert nodes that `serve` runs itself: none, one, or one for each NUMA node."""

import logging
import socket
from dataclasses import replace
from pathlib import Path

from moesplit.config.groups import CapacityConfig, OperationsConfig
from moesplit.config.parse import LOCAL
from moesplit.config.services import ExpertConfig, ServeConfig
from moesplit.errors import MoesplitError
from moesplit.host import system
from moesplit.net.address import Address
from moesplit.weights.gguf_names import parts_of

log = logging.getLogger(__name__)

_LAST_PORT = 65535


def _attention_bytes(model: Path) -> int:
    """About what the attention service keeps on this host besides its cache."""
    from moesplit.weights.checkpoint import Checkpoint

    tensors = Checkpoint.open_supported(model).tensors
    return sum(tensor.data.size for name, tensor in tensors.items() if "_exps." not in name)


def _memory_beside_attention(model: Path) -> int | None:
    """None leaves it to the node. A model that surely fits is not opened, which takes a while."""
    limit = system.memory_limit()
    if sum(part.stat().st_size for part in parts_of(model) if part.is_file()) < limit // 2:
        return None
    return max(limit // 8, int(0.85 * limit) - _attention_bytes(model))


def _numa_nodes_to_use(config: ServeConfig) -> list[int]:
    """Empty unless this host has several sockets, and the flags leave the split open."""
    numa_nodes = system.numa_nodes()
    sockets = {node.socket for node in numa_nodes.values()}
    has_other_nodes = any(source != LOCAL for source in config.experts or ())
    wants_whole_experts = config.fleet.split == "experts" or config.fleet.replicas > 1
    if len(sockets) < 2 or has_other_nodes or wants_whole_experts:
        return []
    log.info(
        "this host has several sockets, so each of its %d NUMA nodes gets an expert node, with "
        "--split width; --split experts runs one for all",
        len(numa_nodes),
    )
    return list(numa_nodes)


def _operations_of(number: int, count: int, operations: OperationsConfig) -> OperationsConfig:
    """The nodes' metrics are on the ports after the attention service's."""
    first = operations.metrics_listen
    if first is None:
        return operations
    if first.port + count > _LAST_PORT:
        raise MoesplitError(
            f"local nodes take the ports after that of --metrics-listen, so it can be at most "
            f"{_LAST_PORT - count}"
        )
    port = first.port and first.port + number
    path = first.path and f"{first.path}.{number}"
    return replace(operations, metrics_listen=replace(first, port=port, path=path))


def local_nodes(model: Path, config: ServeConfig, socket_folder: str) -> list[ExpertConfig]:
    """Several mean a split by width."""
    if config.experts and LOCAL not in config.experts:
        if config.capacity != CapacityConfig():
            flag = "--memory" if config.capacity.memory else "--weight"
            raise MoesplitError(f"{flag} is for a local node; add `{LOCAL}` to --experts")
        return []

    memory = config.capacity.memory or _memory_beside_attention(model)
    numa_nodes: list[int | None] = [*_numa_nodes_to_use(config)] or [None]
    count = len(numa_nodes)
    return [
        ExpertConfig(
            model=str(model),
            listen=Address(path=f"{socket_folder}/expert{number}"),
            name=f"{socket.gethostname()}:local" if numa_node is None else f"numa-{numa_node:03}",
            numa_node=numa_node,
            threads=config.threads and max(1, config.threads // count),
            capacity=replace(config.capacity, memory=memory and memory // count),
            operations=_operations_of(number, count, config.operations),
            credentials=config.credentials,
        )
        for number, numa_node in enumerate(numa_nodes, 1)
    ]
