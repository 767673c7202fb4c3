"""How much of a node's memory is left for experts."""

from moesplit._kernels import MAX_TOKENS, MAX_TOP_K
from moesplit.host import system

# The attention service cuts larger exchanges, so that neither a request nor its reply is more.
PIECE_BYTES = 64 << 20
_PROCESS_BYTES = 112 << 20  # Python and its libraries


def largest_request(hidden_size: int) -> int:
    return MAX_TOKENS * (4 * hidden_size + 8 * MAX_TOP_K) + 1024


def working_bytes(hidden_size: int) -> int:
    """The process itself, with the buffers of one large exchange."""
    return _PROCESS_BYTES + 4 * min(PIECE_BYTES, MAX_TOKENS * 4 * hidden_size)


def most_memory(machine_bytes: int | None = None) -> int:
    return min(machine_bytes or 1 << 60, system.memory_limit())


def usual_budget(machine_bytes: int | None = None) -> int:
    """It goes by all memory, not by what is free, so that placement does not change with that."""
    return int(0.9 * most_memory(machine_bytes))


def room_for_experts(budget: int, hidden_size: int) -> int:
    """Even the smallest budget gives half to experts."""
    return budget - min(working_bytes(hidden_size), budget // 2)
