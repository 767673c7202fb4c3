"""How fast a model would run, from the machines' rates and the network between them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from attention_service.memory.footprint import ModelFootprint
from moesplit import _kernels
from moesplit._kernels import PAGE_TOKENS
from moesplit.bench.roofline import Roofline, Workload
from moesplit.weights.checkpoint import Checkpoint
from moesplit.wire import exchange

PROMPT_TOKENS = 4096
# The shares of a machine's rates that the kernels reach. Attention's scores are in f32.
_READ_SHARE = 0.75
_OPS_SHARE = 0.65
_SCORE_SHARE = 0.17
_VISIT_S = 48e-6  # for a message to a node and its reply, apart from the network
_DRAWS = 2000


@dataclass(frozen=True, slots=True)
class Network:
    """The attention machine's link, which carries as much each way."""

    bytes_per_s: float
    round_trip_s: float
    is_compact: bool


@dataclass(frozen=True, slots=True)
class Nodes:
    shares: Sequence[float]  # of the experts
    rates: Sequence[Roofline]
    by_width: bool = False
    network: Network | None = None  # None on the attention service's own machine
    overlaps: bool = True  # with attention


def wire_bytes(hidden: int, top_k: int, is_compact: bool, is_summed: bool) -> tuple[int, int]:
    """Out and back, for a token's visit to one node. `is_summed` with other nodes' experts."""
    exact = exchange.F32, exchange.F64 if is_summed else exchange.F32
    out, back = (exchange.INT8_BLOCKS, exchange.BF16) if is_compact else exact
    return _kernels.row_bytes(out, hidden) + 8 * top_k, _kernels.row_bytes(back, hidden)


def visits_of(shares: Sequence[float], top_k: int, by_width: bool) -> float:
    """The nodes that have one of a token's experts, with even routing."""
    return len(shares) if by_width else sum(1 - (1 - share) ** top_k for share in shares)


class Estimator:
    """For one request, with even routing, and with every expert in some memory."""

    def __init__(
        self, checkpoint: Checkpoint, footprint: ModelFootprint, device: Roofline, cached: float
    ) -> None:
        """`cached` is the share of the experts that the attention's device computes itself."""
        work = Workload(checkpoint)
        self._layers = len(checkpoint.moe_layers)
        self._hidden = checkpoint.expert_hidden
        self._top_k = checkpoint.top_k
        self._missed = 1 - cached
        self._expert_bytes = work.expert_decode_bytes
        self._expert_ops = work.expert_prompt_ops
        device_bytes = work.decode_bytes - self._missed * self._expert_bytes
        device_ops = work.prompt_ops - self._missed * self._expert_ops
        self._decode_s = device_bytes / (_READ_SHARE * device.bytes_per_s)
        all_ops = device_ops / _OPS_SHARE + _score_ops(checkpoint, footprint) / _SCORE_SHARE
        self._prefill_s = all_ops / device.ops_per_s

    def decode(self, nodes: Nodes) -> float:
        """Tokens a second. A layer waits for the node that has most to read."""
        shares = self._shares(nodes)
        if nodes.by_width:
            loads = np.array([shares])
        else:
            rng = np.random.default_rng(0)
            loads = rng.multinomial(self._top_k, [*shares, 0], _DRAWS)[:, :-1] / self._top_k
        bandwidths = _READ_SHARE * np.array([rates.bytes_per_s for rates in nodes.rates])
        experts_s = self._expert_bytes * float((loads / bandwidths).max(axis=1).mean())
        hop_s = self._layers * _VISIT_S * visits_of(shares, self._top_k, nodes.by_width)
        if nodes.network:
            hop_s += self._layers * nodes.network.round_trip_s + sum(self._wire_s(nodes))
        return 1 / (self._decode_s + experts_s + hop_s)

    def prefill(self, nodes: Nodes) -> float:
        """Tokens a second. Two halves keep at most two of attention, wire and experts at work."""
        loads = zip(self._shares(nodes), nodes.rates, strict=True)
        experts_s = self._expert_ops * max(share / (_OPS_SHARE * r.ops_per_s) for share, r in loads)
        stages = [self._prefill_s, experts_s, *self._wire_s(nodes)]
        return 1 / (max(*stages, sum(stages) / 2) if nodes.overlaps else sum(stages))

    def _shares(self, nodes: Nodes) -> list[float]:
        return [share * self._missed for share in nodes.shares]

    def _wire_s(self, nodes: Nodes) -> list[float]:
        """Out and back, for one token."""
        network = nodes.network
        if network is None:
            return []
        is_summed = len(nodes.shares) > 1 and not nodes.by_width
        messages = self._layers * visits_of(self._shares(nodes), self._top_k, nodes.by_width)
        sizes = wire_bytes(self._hidden, self._top_k, network.is_compact, is_summed)
        return [messages * size / network.bytes_per_s for size in sizes]


def _score_ops(checkpoint: Checkpoint, footprint: ModelFootprint) -> float:
    """For a token in the middle of the prompt, against the keys and values before it."""
    position = PROMPT_TOKENS // 2
    whole = (footprint.cache_values - footprint.window_values) * position
    windowed = footprint.window_values * min(position, footprint.window)
    heads = max(checkpoint.count("attention.head_count", layer=n) for n in checkpoint.layers)
    if checkpoint.count("attention.kv_lora_rank") or not whole + windowed:
        # Every head reads a latent twice.
        return 4.0 * heads * (whole + footprint.entry_values // PAGE_TOKENS * position)
    kv_heads = max(checkpoint.count("attention.head_count_kv", heads, n) for n in checkpoint.layers)
    return 2.0 * heads / kv_heads * (whole + windowed)
