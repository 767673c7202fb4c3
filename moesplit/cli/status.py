"""`moesplit status`."""

import json

from moesplit.cli.device_summary import describe_device, describe_device_experts
from moesplit.client import InferenceClient
from moesplit.config.tools import StatusConfig
from moesplit.errors import Unavailable
from moesplit.host.process import printable
from moesplit.host.tables import print_table
from moesplit.sizes import show_size
from moesplit.v1 import inference_pb2 as pb
from moesplit.wire.status_json import state_of, status_json


def _row(node: pb.NodeStatus) -> list[str]:
    row = [node.name or "-", node.address, state_of(node)]
    if node.problem:
        return row + ["-"] * 6
    timed = [
        f"{time:,.0f} µs" if node.exchanges else "-" for time in (node.compute_us, node.hop_us)
    ]
    memory = f"{show_size(node.held_bytes)} of {show_size(node.memory_bytes)}"
    return [
        *row,
        f"{node.experts_held} of {node.experts_assigned}",
        memory,
        f"{node.load:.0%}",
        *timed,
        node.wire,
    ]


def run(config: StatusConfig) -> None:
    security = config.credentials.load()
    with InferenceClient(str(config.attention), timeout_s=5, security=security) as client:
        try:
            status = client.status()
        except Unavailable as error:
            raise Unavailable(
                f"{error}; name a running attention service with --attention"
            ) from None
    if config.json:
        print(json.dumps(status_json(status), indent=2))
        return
    copies = "split by width" if status.split == "width" else f"--replicas {status.replicas}"
    print(printable(f"Not ready: {status.problem}") if status.problem else "Ready.")
    warm = status.experts - status.cold_experts
    if status.device_experts.slots == status.experts:
        print("All experts are on the device, so no step needs a node.")
    else:
        print(f"{warm:,} of {status.experts:,} experts are in memory, with {copies}.")
    if missing := status.missing_bytes:
        print(f"Degraded: the nodes lack {show_size(missing)}, so the rest is read from disk.")
        if any(node.held_bytes and not node.experts_held for node in status.nodes):
            print("They hold another attention service's split; give both one --split and list.")
    if status.HasField("device"):
        lines = describe_device(status.device) + describe_device_experts(status)
        print(printable("\n".join(lines)))
    print()
    titles = ["node", "address", "state", "experts", "memory", "load", "compute", "hop", "wire"]
    print_table(titles, [_row(node) for node in status.nodes])
    for node in status.nodes:
        if node.problem:
            print(printable(f"{node.address} {node.problem}"))
