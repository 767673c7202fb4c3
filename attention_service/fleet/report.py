"""The fleet's state, for GetStatus and for Prometheus."""

from collections.abc import Callable, Iterator

from prometheus_client.core import Metric

from attention_service.fleet.fleet import Fleet
from attention_service.fleet.node import Node
from moesplit.net.metrics_server import metric
from moesplit.v1 import inference_pb2 as pb


def _state(fleet: Fleet, node: Node) -> "pb.NodeStatus.State.ValueType":
    if node.problem:
        return pb.NodeStatus.STATE_REFUSED if node.refusal else pb.NodeStatus.STATE_DOWN
    if node.leaving:
        return pb.NodeStatus.STATE_DRAINING
    if fleet.split.is_spare(node):
        return pb.NodeStatus.STATE_SPARE
    return pb.NodeStatus.STATE_SERVING if node.warmed else pb.NodeStatus.STATE_WARMING


def _node_status(fleet: Fleet, node: Node) -> pb.NodeStatus:
    compute_us, hop_us = node.timings.medians_us()
    status = pb.NodeStatus(
        address=str(node.address),
        name=node.name,
        state=_state(fleet, node),
        problem=node.problem or "",
        exchanges=node.timings.exchanges,
        compute_us=compute_us,
        hop_us=hop_us,
        losses=node.losses,
    )
    description = node.description
    link = node.link
    if description and link:
        status.experts_assigned = int(node.assigned.sum())
        status.experts_held = int(node.resident.sum())
        status.held_bytes = node.resident_bytes
        status.memory_bytes = description.capacity.memory_bytes
        status.weight = description.capacity.weight or 1
        status.load = node.utilisation.share
        status.wire = "compact" if link.compact else "exact"
        status.release = description.release
        status.instruction_set = description.instruction_set
    return status


def status_of(fleet: Fleet, problem: str | None) -> pb.GetStatusResponse:
    return pb.GetStatusResponse(
        problem=problem or "",
        missing_bytes=fleet.split.missing_bytes,
        experts=fleet.expert_count,
        cold_experts=fleet.cold_experts(),
        replicas=fleet.config.replicas,
        split=fleet.config.split or "experts",
        nodes=[_node_status(fleet, node) for node in fleet.nodes],
    )


def fleet_metrics(fleet: Fleet) -> Iterator[Metric]:
    nodes = {(str(node.address),): node for node in fleet.nodes}
    yield metric(
        "fleet_missing_bytes",
        "Memory lacking for one copy of every expert",
        fleet.split.missing_bytes,
    )
    yield metric("fleet_cold_experts", "Experts in no usable node's memory", fleet.cold_experts())
    for name, meaning, read in _NODE_METRICS:
        yield metric(
            f"node_{name}", meaning, {key: read(node) for key, node in nodes.items()}, "node"
        )


_NODE_METRICS: list[tuple[str, str, Callable[[Node], float]]] = [
    ("up", "1 if the node can take work", lambda node: not node.problem),
    ("losses_total", "How often it has been lost", lambda node: node.losses),
    ("exchanges_total", "Exchanges that it has answered", lambda node: node.timings.exchanges),
    ("compute_seconds_total", "Its time in those", lambda node: node.timings.compute_ns / 1e9),
    (
        "hop_seconds",
        "The rest of a round trip, as a recent median",
        lambda node: node.timings.medians_us()[1] / 1e6,
    ),
]
