"""The route that gathers every attention service's status."""

import asyncio

from pydantic import TypeAdapter
from typing_extensions import TypedDict

from gateway.upstream.balancer import Balancer
from gateway.upstream.client import Upstream
from moesplit.errors import MoesplitError
from moesplit.release import RELEASE
from moesplit.wire.status_json import status_json


class NodeStatus(TypedDict):
    """`state` is serving, warming, draining, down, refused or spare."""

    address: str
    name: str
    state: str
    problem: str
    experts_assigned: int
    experts_held: int
    held_bytes: int
    memory_bytes: int
    weight: float
    load: float
    exchanges: int
    compute_us: float
    hop_us: float
    wire: str
    instruction_set: str
    losses: int
    release: str


class CacheUse(TypedDict):
    """Requests hold those that are `used`, and only the prefix cache keeps the `cached`."""

    capacity: int
    used: int
    cached: int


class DraftSource(TypedDict):
    name: str
    drafted_tokens: int
    accepted_tokens: int
    problem: str


class Activity(TypedDict):
    """Tokens, steps and times are totals, which start again with each new `instance_id`."""

    instance_id: str
    uptime_s: float
    requests: int
    requests_running: int
    computed_tokens: int
    generated_tokens: int
    steps: int
    experts_s: float
    hop_s: float
    attention_s: float
    kv_pages: CacheUse
    states: CacheUse | None
    drafts: list[DraftSource]


class ExpertLoad(TypedDict):
    """For each layer from `first_layer` on, the tokens that each expert has computed."""

    first_layer: int
    experts_per_layer: int
    tokens: list[list[int]]


class KernelCheck(TypedDict):
    """With a `problem`, the plain path has replaced this kernel."""

    name: str
    problem: str
    comparisons: int
    error: float
    tolerance: float


class DeviceStatus(TypedDict):
    """The reasons are empty unless the GPU's kernels, or its graphs, are not in use."""

    backend: str
    plain_reason: str
    eager_reason: str
    checks: list[KernelCheck]
    check_s: float


class DeviceExperts(TypedDict):
    """All zeros where the nodes compute every expert. Hits and misses are of generated tokens."""

    slots: int
    cache_bytes: int
    hits: int
    misses: int
    fills: int
    filled_bytes: int
    buffer_bytes: int
    streamed_bytes: int
    shared: float
    pinned: float
    problem: str


class ServedModel(TypedDict):
    name: str
    architecture: str
    type: str
    context_tokens: int
    kv_type: str
    takes_images: bool


class ServiceStatus(TypedDict):
    """GetStatusResponse, which inference.proto explains."""

    ready: bool
    problem: str
    missing_bytes: int
    experts: int
    cold_experts: int
    replicas: int
    split: str
    nodes: list[NodeStatus]
    activity: Activity | None
    expert_load: ExpertLoad | None
    device: DeviceStatus | None
    device_experts: DeviceExperts | None
    model: ServedModel | None
    release: str


class AttentionService(TypedDict):
    """One that does not answer has an `error` in place of `model` and `status`."""

    address: str
    model: str | None
    status: ServiceStatus | None
    error: str | None


class Status(TypedDict):
    attention_services: list[AttentionService]
    release: str


_SERVICE_STATUS = TypeAdapter(ServiceStatus)


async def _ask(upstream: Upstream) -> AttentionService:
    address = str(upstream.address)
    try:
        reply = await upstream.status(expert_load=True)
        model = (await upstream.session()).info.name
    except MoesplitError as error:
        return {"address": address, "model": None, "status": None, "error": str(error)}
    fields = _SERVICE_STATUS.validate_python(status_json(reply))
    return {"address": address, "model": model, "status": fields, "error": None}


async def status(balancer: Balancer) -> Status:
    services = await asyncio.gather(*map(_ask, balancer.upstreams))
    for name, upstreams in balancer.by_model().items():  # as a request must name them
        for upstream, service in zip(balancer.upstreams, services, strict=True):
            if upstream in upstreams and service["model"]:
                service["model"] = name
    return {"attention_services": services, "release": RELEASE}
