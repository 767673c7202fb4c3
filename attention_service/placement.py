"""Checks that nodes hold this model, and says which node computes which expert."""

from collections.abc import Mapping, Sequence

import numpy as np

from moesplit.address import Address
from moesplit.arrays import Ints
from moesplit.errors import MoesplitError
from moesplit.v1 import experts_pb2 as pb

_MODEL_FIELDS = (
    "expert_count",
    "hidden_size",
    "expert_width",
    "activation",
    "biased",
    "router_hash",
)


def check_weights(
    address: Address,
    node: pb.DescribeResponse,
    model: Mapping[int, pb.ExpertLayer],
    others: Mapping[Address, pb.DescribeResponse],
) -> None:
    """A node must have the same model as this service, in the same quantisation as other nodes."""
    for layer in node.layers:
        own = model.get(layer.layer, pb.ExpertLayer())
        for field in _MODEL_FIELDS:
            if getattr(layer, field) != getattr(own, field):
                raise MoesplitError(
                    f"the expert node at {address} has other weights than this service: its "
                    f"{field.replace('_', ' ')} differs in layer {layer.layer}; "
                    "start both on the same model"
                )
    held = {layer.layer: layer for layer in node.layers}
    for other, description in others.items():
        for layer in description.layers:
            if held.get(layer.layer, layer) != layer:
                raise MoesplitError(
                    f"the expert nodes at {address} and {other} have other weights in layer "
                    f"{layer.layer}; give all nodes the same file"
                )


def place(
    model: Mapping[int, pb.ExpertLayer], nodes: Sequence[pb.DescribeResponse]
) -> dict[int, Ints]:
    """For each layer, the index of each expert's node.

    Experts are dealt in turn to the nodes that have their layer, in the order of their names.
    """
    by_name = sorted(range(len(nodes)), key=lambda index: nodes[index].name)
    held = [{layer.layer for layer in node.layers} for node in nodes]
    owners = {}
    for index, layer in model.items():
        holders = np.array([node for node in by_name if index in held[node]], np.int32)
        if not len(holders):
            raise MoesplitError(f"no expert node has layer {index}; check their --layers")
        owners[index] = holders[(np.arange(layer.expert_count) + index) % len(holders)]
    return owners
