"""GetStatus as JSON. Unlike protobuf's own form, this keeps large numbers as numbers."""

from typing import Any

import numpy as np
from google.protobuf.json_format import ParseDict
from google.protobuf.message import Message

from moesplit.v1 import inference_pb2 as pb


def state_of(node: pb.NodeStatus) -> str:
    return pb.NodeStatus.State.Name(node.state).removeprefix("STATE_").lower()


def _fields(message: Message) -> dict[str, Any]:
    """A message that is unset becomes None."""
    fields = {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}
    for name, value in fields.items():
        if isinstance(value, Message):
            fields[name] = _fields(value) if message.HasField(name) else None
    return fields


def device_json(status: pb.GetStatusResponse) -> dict[str, Any] | None:
    if not status.HasField("device"):
        return None
    return _fields(status.device) | {"checks": [_fields(check) for check in status.device.checks]}


def status_json(status: pb.GetStatusResponse) -> dict[str, Any]:
    fields: dict[str, Any] = {"ready": not status.problem} | _fields(status)
    fields["nodes"] = [_fields(node) | {"state": state_of(node)} for node in status.nodes]
    fields["device"] = device_json(status)
    if fields["activity"]:
        fields["activity"]["drafts"] = [_fields(source) for source in status.activity.drafts]
    if load := fields["expert_load"]:
        tokens = np.frombuffer(load["tokens"], "<u8")
        load["tokens"] = tokens.reshape(-1, load["experts_per_layer"]).tolist()
    return fields


def status_from_json(fields: dict[str, Any]) -> pb.GetStatusResponse:
    """Without the experts' load."""
    nodes = [node | {"state": f"STATE_{node['state'].upper()}"} for node in fields["nodes"]]
    plain = fields | {"nodes": nodes, "expert_load": None}
    return ParseDict(plain, pb.GetStatusResponse(), ignore_unknown_fields=True)
