"""The expert nodes that `serve` runs itself: none, one, or one for each NUMA node."""

import logging
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from moesplit.config.parse import LOCAL
from moesplit.errors import MoesplitError
from moesplit.host import system

log = logging.getLogger(__name__)


def _attention_bytes(model: Path) -> int:
    """About what the attention service keeps on this host besides its cache."""
    from moesplit.weights.checkpoint import Checkpoint

    tensors = Checkpoint.open_supported(model).tensors
    return sum(tensor.data.size for name, tensor in tensors.items() if "_exps." not in name)


def _memory_beside_attention(model: Path) -> int | None:
    """None leaves it to the node. A model that surely fits is not opened, which takes a while."""
    from moesplit.weights.gguf_names import parts_of

    limit = system.memory_limit()
    if sum(part.stat().st_size for part in parts_of(model) if part.is_file()) < limit // 2:
        return None
    return max(limit // 8, int(0.85 * limit) - _attention_bytes(model))


def local_nodes(model: Path, settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each one's own settings. Several mean a split by width."""
    sources = settings.get("experts") or [LOCAL]
    if LOCAL not in sources:
        for flag, unset in ("memory", None), ("weight", 1):
            if settings.get(flag, unset) != unset:
                raise MoesplitError(f"--{flag} is for a local node; add `{LOCAL}` to --experts")
        return []
    memory, numa = settings.get("memory") or _memory_beside_attention(model), system.numa_nodes()
    alone = (
        len(sources) == 1
        and settings.get("split") != "experts"
        and settings.get("replicas", 1) == 1
    )
    if not alone or len({node.socket for node in numa.values()}) < 2:
        return [{"memory": memory, "name": f"{socket.gethostname()}:local"}]
    log.info(
        "this host has several sockets, so each of its %d NUMA nodes gets an expert node, with "
        "--split width; --split experts runs one for all",
        len(numa),
    )
    threads = settings.get("threads")
    return [
        {
            "numa_node": index,
            "name": f"numa-{index:03}",
            "memory": memory and memory // len(numa),
            "threads": threads and max(1, threads // len(numa)),
        }
        for index in numa
    ]
