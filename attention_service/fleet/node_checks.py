"""Checks that nodes hold this model, and that none is listed twice."""

import math
from collections.abc import Mapping

from moesplit.errors import MoesplitError
from moesplit.net.address import Address
from moesplit.v1 import experts_pb2 as pb

_BLOCK_ADVICE = ". That layer is the prediction block, which may come from an mtp-*.gguf"
_MODEL_FIELDS = (
    "expert_count",
    "hidden_size",
    "expert_width",
    "activation",
    "gate_limit",
    "up_limit",
    "biased",
    "router_hash",
)


def check_distinct(
    address: Address, node: pb.DescribeResponse, others: Mapping[Address, pb.DescribeResponse]
) -> None:
    for other, description in others.items():
        if description.instance_id == node.instance_id:
            raise MoesplitError(f"{address} and {other} are the same expert node")


def check_capacity(address: Address, node: pb.DescribeResponse) -> None:
    """A weight of 0 stands for the default."""
    if not node.HasField("capacity"):
        raise MoesplitError(f"the expert node at {address} does not say what it can hold")
    if not 0 <= node.capacity.weight < math.inf:
        raise MoesplitError(
            f"the expert node at {address} gives its --weight as {node.capacity.weight}"
        )


def check_weights(
    address: Address,
    node: pb.DescribeResponse,
    model: Mapping[int, pb.ExpertLayer],
    others: Mapping[Address, pb.DescribeResponse],
) -> None:
    """A node must have the same model as this service, in the same quantisation as other nodes.

    Where `model` has no router hash, any will do.
    """
    for layer in node.layers:
        own = model.get(layer.layer, pb.ExpertLayer())
        if own.activation > pb.ACTIVATION_GEGLU and not node.release:
            name = pb.Activation.Name(own.activation).removeprefix("ACTIVATION_")
            raise MoesplitError(
                f"the expert node at {address} is of release 0.1.0, which cannot compute "
                f"this model's activation, {name}; upgrade the node"
            )
        for field in _MODEL_FIELDS:
            is_known = field != "router_hash" or own.router_hash
            if is_known and getattr(layer, field) != getattr(own, field):
                raise MoesplitError(
                    f"the expert node at {address} has other weights than this service: its "
                    f"{field.replace('_', ' ')} differs in layer {layer.layer}; "
                    f"start both on the same model{_BLOCK_ADVICE * layer.predicts}"
                )
    held = {layer.layer: layer for layer in node.layers}
    for other, description in others.items():
        for layer in description.layers:
            if held.get(layer.layer, layer) != layer:
                raise MoesplitError(
                    f"the expert nodes at {address} and {other} have other weights in layer "
                    f"{layer.layer}; give all nodes the same file{_BLOCK_ADVICE * layer.predicts}"
                )
