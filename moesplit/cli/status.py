"""`moesplit status`."""

import json
from typing import Any

from moesplit._kernels import PAGE_TOKENS
from moesplit.cli.device_summary import describe_device, describe_device_experts
from moesplit.cli.gateway_client import check, gateway_client
from moesplit.client import InferenceClient
from moesplit.config.groups import GRPC_PORT
from moesplit.config.tools import StatusConfig
from moesplit.errors import MoesplitError, Unavailable
from moesplit.host.process import printable
from moesplit.host.tables import print_table
from moesplit.net.address import LOOPBACK
from moesplit.release import FIRST_RELEASE
from moesplit.sizes import show_size
from moesplit.v1 import inference_pb2 as pb
from moesplit.wire.status_json import state_of, status_from_json, status_json

_SOURCES = {"ngram": "n-grams", "model": "the model"}


def _row(node: pb.NodeStatus) -> list[str]:
    row = [node.name or "-", node.address, state_of(node)]
    if node.problem:
        return row + ["-"] * 8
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
        f"{node.weight:g}",
        node.release or FIRST_RELEASE,
    ]


def _use_of(name: str, use: pb.CacheUse) -> str:
    return f"{name}: {use.used:,} in use and {use.cached:,} kept for prefixes, of {use.capacity:,}."


def _drafts(source: pb.DraftSource) -> str:
    if source.problem:
        return f"none, since {source.problem}"
    if not source.drafted_tokens:
        return "none yet"
    share = source.accepted_tokens / source.drafted_tokens
    return f"{share:.0%} of {source.drafted_tokens:,} guesses were right"


def _show_work(status: pb.GetStatusResponse) -> None:
    model = status.model
    activity = status.activity
    if status.HasField("model"):
        print(
            f"{printable(model.name)} ({printable(f'{model.architecture}, {model.type}')}), "
            f"with a context of {model.context_tokens:,} tokens."
        )
    print(f"The attention service is of release {printable(status.release or FIRST_RELEASE)}.")
    waiting = max(0, activity.requests - activity.requests_running)
    print(f"Requests: {activity.requests_running} running and {waiting} waiting.")
    print(_use_of(f"KV pages of {PAGE_TOKENS} tokens", activity.kv_pages))
    if activity.HasField("states"):
        print(_use_of("Recurrent states", activity.states))
    for source in activity.drafts:
        print(
            printable(f"Drafts from {_SOURCES.get(source.name, source.name)}: {_drafts(source)}.")
        )


def _ask_gateway(url: str, config: StatusConfig) -> None:
    with gateway_client(url, config.access) as client:
        try:
            reply = check(client.get("/status")).json()
            services = reply["attention_services"]
        except (ValueError, KeyError, TypeError):
            raise MoesplitError(f"{url} is not a gateway of moesplit") from None
    if config.json:
        print(json.dumps(reply, indent=2))
    else:
        _show_gateway(reply)
    if not any(service["status"] for service in services):
        raise Unavailable("none of the gateway's attention services answers")


def _show_gateway(reply: dict[str, Any]) -> None:
    print(printable(f"The gateway is of release {reply.get('release', FIRST_RELEASE)}."))
    for service in reply["attention_services"]:
        print(printable(f"\n{service['address']}"))
        if service["status"]:
            _show(status_from_json(service["status"]))
        else:
            print(printable(f"It does not answer: {service['error']}"))


def run(config: StatusConfig) -> None:
    if config.url and not config.attention:
        _ask_gateway(config.url, config)
        return
    security = config.credentials.load()
    address = config.attention or f"{LOOPBACK}:{GRPC_PORT}"
    with InferenceClient(str(address), timeout_s=5, security=security) as client:
        try:
            status = client.status()
        except Unavailable as error:
            raise Unavailable(
                f"{error}; name a running attention service with --attention, "
                "or a gateway with --url"
            ) from None
    if config.json:
        print(json.dumps(status_json(status), indent=2))
    else:
        _show(status)


def _show(status: pb.GetStatusResponse) -> None:
    copies = "split by width" if status.split == "width" else f"--replicas {status.replicas}"
    print(printable(f"Not ready: {status.problem}") if status.problem else "Ready.")
    _show_work(status)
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
    print_table([*titles, "weight", "release"], [_row(node) for node in status.nodes])
    for node in status.nodes:
        if node.problem:
            print(printable(f"{node.address} {node.problem}"))
