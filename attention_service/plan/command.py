"""`moesplit plan`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from attention_service.batch import Limits
from attention_service.fleet.membership import Membership
from attention_service.fleet.node_checks import check_capacity, check_distinct, check_weights
from attention_service.fleet.placement import Member, Placement, place
from attention_service.fleet.splits import expert_bytes_of, members_of
from attention_service.memory.division import Divider, Division
from attention_service.memory.expert_memory import ExpertMemory, ExpertSizes
from attention_service.memory.sizing import (
    DeviceMemory,
    costs_of,
    expert_bytes,
    host_bytes,
)
from attention_service.models.opening import OpenModel, open_model
from attention_service.plan.estimate import visits_of, wire_bytes
from attention_service.plan.speeds import show_speeds
from attention_service.scheduling.snapshots import max_running
from moesplit import _kernels
from moesplit.client import ExpertClient
from moesplit.config.groups import CacheConfig, FleetConfig
from moesplit.config.tools import PlanConfig
from moesplit.errors import MoesplitError
from moesplit.host import memory_budget
from moesplit.host.tables import print_table
from moesplit.hub.resolve import headers_of
from moesplit.net.address import Address
from moesplit.net.security import Security
from moesplit.sizes import show_size
from moesplit.v1 import experts_pb2 as pb
from moesplit.weights.checkpoint import Checkpoint
from moesplit.weights.expert_layers import ExpertLayer


@dataclass(frozen=True, slots=True)
class _PlannedFleet:
    members: list[Member]
    expert_bytes: dict[int, int]
    experts: int  # in a layer
    config: FleetConfig

    @property
    def total_bytes(self) -> int:
        return sum(self.expert_bytes.values()) * self.experts

    def placed(self, members: Sequence[Member], replicas: int = 1) -> Placement:
        return place(self.expert_bytes, self.experts, members, replicas)


def _ask(
    sources: Sequence[Address | str], security: Security, checkpoint: Checkpoint
) -> tuple[list[Member], dict[int, int]]:
    """Refuses the nodes that an attention service would."""
    membership = Membership(sources)
    layers = checkpoint.moe_layers
    found = [ExpertLayer.find(checkpoint, layer) for layer in layers]
    model = {layer.index: layer.outline() for layer in found}
    if not found[0].router.data.any():  # the zeros of a file of which only headers were fetched
        for outline in model.values():
            outline.ClearField("router_hash")
    nodes: dict[Address, pb.DescribeResponse] = {}
    addresses = membership.addresses()
    if not addresses:
        raise MoesplitError("; ".join(membership.problems.values()) or "--experts names no node")
    for address in addresses:
        named = (
            replace(security, tls_name=security.server_name(address) or None)
            if security.tls_ca
            else security
        )
        with ExpertClient(str(address), timeout_s=5, security=named) as client:
            description = client.describe(with_prediction=checkpoint.prediction_layer is not None)
        check_distinct(address, description, nodes)
        check_capacity(address, description)
        check_weights(address, description, model, nodes)
        nodes[address] = description
    descriptions = list(nodes.values())
    members = members_of(descriptions, addresses)
    uncovered = set(layers).difference(*(member.layers for member in members))
    if uncovered == {checkpoint.prediction_layer}:
        print("The nodes lack the prediction block, so the model will give no drafts.\n")
        layers = layers[:-1]
    elif uncovered:
        raise MoesplitError(f"no expert node has layer {min(uncovered)}: check their --layers")
    return members, expert_bytes_of(descriptions, layers)


def _show_device_experts(experts: ExpertMemory) -> None:
    sizes = experts.sizes
    if experts.holds_all:
        share = "all of them, so no step needs a node"
    else:
        share = f"{experts.share:.0%} of the {show_size(sizes.total_bytes)}"
    print(
        f"  experts   {show_size(experts.cache_bytes + sizes.bias_bytes)} for a cache of "
        f"{sum(experts.slots.values()):,}, which is {share}"
    )
    if experts.buffer_bytes:
        print(f"  buffers   {show_size(experts.buffer_bytes)}, to stream the others for prompts")


def _show_attention(model: OpenModel, config: PlanConfig, beside_nodes: bool) -> Division:
    gpu_memory = config.device_memory
    kv_type = config.kv_type
    checkpoint = model.checkpoint
    footprint = model.footprint
    encoder_bytes = footprint.encoder_bytes(bool(gpu_memory))
    trained = checkpoint.size("context_length")
    weights = footprint.gpu_weight_bytes if gpu_memory else footprint.weight_bytes
    device_bytes = gpu_memory or host_bytes(weights, expert_bytes(checkpoint) * beside_nodes)
    divider = Divider(
        ExpertSizes.of(checkpoint),
        DeviceMemory(
            device_bytes - encoder_bytes, weights, footprint, not gpu_memory, config.state_memory
        ),
        costs_of(checkpoint, footprint, bool(gpu_memory)),
        trained,
        is_fast=bool(gpu_memory),
    )
    flags = CacheConfig(
        context=config.context,
        kv_tokens=config.kv_tokens,
        kv_type=kv_type,
        device_experts=config.device_experts,
        stream_experts=config.stream_experts if gpu_memory else "never",
    )
    division = divider.divide(flags)
    memory = division.memory
    experts = division.experts
    step_tokens = division.step_tokens
    tokens = min(division.kv_tokens, config.kv_tokens or division.kv_tokens)
    token_bytes = footprint.token_bytes(kv_type)
    fixed = memory.fixed_bytes(step_tokens)
    device = "a GPU" if gpu_memory else "this host"
    print(f"Attention, on {device} with {show_size(device_bytes)}")
    if encoder_bytes:
        print(f"  encoder   {show_size(encoder_bytes)} for images, which --mmproj off saves")
    print(f"  weights   {show_size(weights)}; the embeddings stay in the file")
    print(f"  working   {show_size(fixed - weights)}, for steps of {step_tokens:,} tokens")
    if states := memory.states(step_tokens):
        print(
            f"  states    {show_size(states * footprint.state_bytes)} for {states} recurrent ones, "
            f"so the most requests at once are {max_running(Limits(0, states=states))}"
        )
    if experts:
        _show_device_experts(experts)
    elif gpu_memory:
        print(
            f"  experts   none{', since the context leaves no room' * bool(flags.device_experts)}"
        )
    held = memory.held_bytes(step_tokens)
    kv_bytes = division.kv_bytes(tokens)
    saving = ", and less beyond the windows" * (kv_bytes < tokens * token_bytes)
    print(
        f"  KV cache  {show_size(token_bytes)} a token in {kv_type}{saving}, so {tokens:,} tokens "
        f"fit in {show_size(kv_bytes)}"
    )
    if not tokens:
        lacking = held + token_bytes * _kernels.PAGE_TOKENS - memory.device_bytes
        lowered = ["--state-memory"] * bool(states) + ["--device-experts"] * bool(experts)
        remedy = f"; try a lower {' or '.join(lowered)}" * bool(lowered)
        print(f"  context   none: the device lacks {show_size(lacking)}{remedy}")
    else:
        context = min(tokens, trained, config.context or trained)
        short = ", which is less than --context" * (context < (config.context or 0))
        print(f"  context   {context:,} tokens of the model's {trained:,}{short}")
    for flag, context in divider.alternatives(flags, tokens).items():
        print(f"            {context:,} with {flag}{' on this host' * ('cpu' in flag)}")
    return division


def _show_nodes(
    fleet: _PlannedFleet, counts: Sequence[int], held: Sequence[int], missing: int
) -> None:
    what = "strips" if fleet.config.by_width else "experts"
    rows = [
        [
            member.name,
            f"{member.weight:g}",
            show_size(member.memory_bytes),
            f"{count:,}",
            show_size(size),
        ]
        for member, count, size in zip(fleet.members, counts, held, strict=True)
    ]
    print(
        f"\nExperts: {len(fleet.expert_bytes) * fleet.experts:,}, in {show_size(fleet.total_bytes)}"
    )
    print_table(["node", "weight", "room", what, "memory"], rows, indent=2)
    if missing:
        print(
            f"  The nodes lack {show_size(missing)}, so {missing / fleet.total_bytes:.0%} "
            "would be read from disk."
        )


def _show_wire(fleet: _PlannedFleet, checkpoint: Checkpoint, shares: Sequence[float]) -> None:
    """`shares` is each node's part of the work. A token visits those with its experts."""
    hidden = checkpoint.expert_hidden
    top_k = checkpoint.top_k
    by_width = fleet.config.by_width
    visits = visits_of(shares, top_k, by_width)
    messages = visits * len(fleet.expert_bytes)
    print(f"\nOn the wire for each token, with {visits:.1f} nodes a layer and even routing")
    for name in "exact", "compact":
        if fleet.config.wire in (name, "auto"):
            is_summed = len(shares) > 1 and not by_width
            out, back = wire_bytes(hidden, top_k, name == "compact", is_summed)
            print(
                f"  {name:<8}  {show_size(out * messages)} out, {show_size(back * messages)} back"
            )


def _after_loss(fleet: _PlannedFleet, placement: Placement, lost: int) -> str:
    others = fleet.members[:lost] + fleet.members[lost + 1 :]
    if uncovered := set(fleet.expert_bytes).difference(*(member.layers for member in others)):
        return f"requests fail until it returns: no other node has layer {min(uncovered)}"
    kept = np.delete(placement.ranks >= 0, lost, axis=0).any(axis=0)
    if kept.all():
        return "absorbed in memory, and already warm"
    if missing := fleet.placed(others).missing_bytes:
        return f"served, but {show_size(missing)} stays on disk"
    cold = int((~kept).sum(axis=1) @ np.array(list(fleet.expert_bytes.values())))
    return f"absorbed in memory, once the others have loaded {show_size(cold)}"


def _show_losses(fleet: _PlannedFleet, placement: Placement) -> None:
    print("\nIf a node is lost")
    rows = [
        [member.name, _after_loss(fleet, placement, i)] for i, member in enumerate(fleet.members)
    ]
    print_table([], rows, indent=2)
    left = sorted(fleet.members, key=lambda member: member.memory_bytes)[:-1]
    count = 0
    while left and not fleet.placed(left).missing_bytes:
        left.pop()
        count += 1
    if count > 1:
        print(f"  Memory is enough even without the {count} largest.")


def _show_fleet(fleet: _PlannedFleet, checkpoint: Checkpoint) -> list[float]:
    """Returns each node's share of the work."""
    count = len(fleet.members)
    if fleet.config.by_width:
        strip = fleet.total_bytes // count
        held = [min(strip, member.memory_bytes) for member in fleet.members]
        strips = [len(fleet.expert_bytes) * fleet.experts * size // strip for size in held]
        _show_nodes(fleet, strips, held, strip * count - sum(held))
        _show_wire(fleet, checkpoint, [1 / count] * count)
        print("\nIf a node is lost, requests fail until it returns.")
        return [1 / count] * count
    placement = fleet.placed(fleet.members, fleet.config.replicas)
    counts = (placement.ranks >= 0).sum(axis=2)
    sizes = np.array(list(fleet.expert_bytes.values()))
    _show_nodes(
        fleet, counts.sum(axis=1).tolist(), (counts @ sizes).tolist(), placement.missing_bytes
    )
    # An expert that nobody keeps goes to the node with the best score.
    owners = np.where(placement.ranks == 0, np.inf, placement.scores).argmax(axis=0)
    shares = [float((owners == node).mean()) for node in range(count)]
    _show_wire(fleet, checkpoint, shares)
    _show_losses(fleet, placement)
    return shares


def _imagined_members(
    config: PlanConfig, checkpoint: Checkpoint, attention_bytes: int
) -> list[Member]:
    """Those of --nodes, or else one on this machine."""
    if config.nodes:
        nodes = {f"node-{number}": node for number, node in enumerate(config.nodes, 1)}
    else:
        taken_bytes = 0 if config.device_memory else attention_bytes
        nodes = {"here": (max(0, memory_budget.usual_budget() - taken_bytes), 1.0)}
    hidden_size = checkpoint.expert_hidden
    layers = frozenset(checkpoint.moe_layers)
    return [
        Member(name, memory_budget.room_for_experts(memory, hidden_size), weight, layers)
        for name, (memory, weight) in nodes.items()
    ]


def run(config: PlanConfig) -> None:
    if config.nodes and config.experts:
        raise MoesplitError("give either --nodes or --experts")
    if (
        isinstance(config.device_experts, int)
        and config.device_experts
        and not config.device_memory
    ):
        raise MoesplitError("--device-experts is a GPU's memory, so give --device-memory too")
    security = config.credentials.load()
    with headers_of(config.model) as path:
        model = open_model(
            path, config.draft in ("auto", "model"), config.mmproj, image_tokens=config.image_tokens
        )
        checkpoint = model.checkpoint
        layers = checkpoint.moe_layers
        sizes = {layer: ExpertLayer.find(checkpoint, layer).expert_bytes for layer in layers}
        beside_nodes = not config.nodes
        if config.experts:
            members, sizes = _ask(config.experts, security, checkpoint)
            beside_nodes = Membership(config.experts).names_this_host()
        division = _show_attention(model, config, beside_nodes)
        if division.experts and division.experts.holds_all:
            print("\nThe nodes are asked to keep nothing, and losing one changes nothing.")
            return
        if not config.experts:
            attention_bytes = division.memory.held_bytes(division.step_tokens)
            members = _imagined_members(config, checkpoint, attention_bytes)
        fleet = _PlannedFleet(members, sizes, checkpoint.size("expert_count"), config.fleet)
        shares = _show_fleet(fleet, checkpoint)
        weights = [member.weight for member in members]
        show_speeds(checkpoint, config, division, shares, weights, beside_nodes)
