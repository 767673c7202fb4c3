"""The part of `plan` that shows estimated speeds."""

from collections.abc import Sequence
from functools import cache

from attention_service.memory.division import Division
from attention_service.plan.estimate import PROMPT_TOKENS, Estimator, Network, Nodes
from moesplit.bench.roofline import Roofline
from moesplit.config.tools import PlanConfig
from moesplit.host.cpu import Cpu
from moesplit.host.tables import print_table
from moesplit.weights.checkpoint import Checkpoint

_USUAL_GPU = 900.0, 100_000.0
_NODE_COUNTS = 2, 4, 8, 16, 32


@cache
def _this_machine() -> Roofline:
    return Roofline.measure(Cpu.start())


def _rates(given: tuple[float, float] | None) -> Roofline:
    return Roofline(given[0] * 1e9, given[1] * 1e9) if given else _this_machine()


def show_speeds(
    checkpoint: Checkpoint,
    config: PlanConfig,
    division: Division,
    shares: Sequence[float],
    weights: Sequence[float],
    beside_nodes: bool,
) -> None:
    flags = config.rates
    node = _rates(flags.node_rates)
    device = _rates(flags.device_rates or (_USUAL_GPU if config.device_memory else None))
    cached = division.experts.share if division.experts else 0.0
    estimator = Estimator(checkpoint, division.memory.footprint, device, cached)
    network = Network(
        flags.link_speed * 1e9 / 8, flags.round_trip / 1e3, config.fleet.wire != "exact"
    )
    by_width = config.fleet.by_width
    fleets = {
        "as planned": Nodes(
            shares,
            [Roofline(node.bytes_per_s * weight, node.ops_per_s * weight) for weight in weights],
            by_width,
            None if beside_nodes and not config.experts else network,
            overlaps=bool(config.device_memory) or not beside_nodes,
        )
    }
    for count in _NODE_COUNTS:
        fleets[f"{count} machines"] = Nodes([1 / count] * count, [node] * count, by_width, network)

    print("\nEstimated speed of one request, in tokens/s, with every expert in memory")
    print(f"  attention  {device}")
    print(f"  a node     {node}, times its weight")
    print(f"  network    {flags.link_speed:g} Gbit/s, with a round trip of {flags.round_trip:g} ms")
    rows = [
        [name, f"{estimator.prefill(nodes):,.0f}", f"{estimator.decode(nodes):,.1f}"]
        for name, nodes in fleets.items()
    ]
    print_table(["nodes", f"prefill of {PROMPT_TOKENS:,}", "decode"], rows, indent=2)
    if division.experts and division.experts.buffer_bytes:
        print("  Streaming is left out, so prefill may be faster.")
