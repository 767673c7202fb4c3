"""The configuration of each service, and of `serve`, which runs all three."""

from dataclasses import dataclass
from typing import Any

from moesplit.config import parse
from moesplit.config.flag import flag
from moesplit.config.groups import (
    GRPC_PORT,
    NODE_SOURCES,
    CapacityConfig,
    ClientCredentials,
    EngineConfig,
    ExpertDiskConfig,
    FleetConfig,
    HttpConfig,
    LogConfig,
    OfferConfig,
    OperationsConfig,
    SamplingConfig,
    ServerCredentials,
    drain_wait_flag,
    model_argument,
    own_experts_flag,
    threads_flag,
)
from moesplit.errors import MoesplitError
from moesplit.net.address import Address


def _listen_flag() -> Any:
    return flag("ADDR", Address.parse, "HOST:PORT or unix:PATH for gRPC", required=True)


def _accept_nodes_flag() -> Any:
    return flag("", parse.switch, "give a share to any node that is started with --from", "0")


def check_joining(accepts_nodes: bool, listen: Address, credentials: ServerCredentials) -> None:
    """A node sees every hidden state, and decides every answer."""
    if accepts_nodes and not (listen.is_loopback or credentials.is_guarded):
        raise MoesplitError("--accept-nodes beyond loopback needs --token or --tls-client-ca")


def _recovery_wait_flag() -> Any:
    return flag(
        "S", parse.seconds, "seconds that requests wait while some expert has no node", "10"
    )


@dataclass(frozen=True, kw_only=True)
class ExpertConfig:
    model: str | None = model_argument(is_optional=True)
    from_: Address | None = flag(
        "ADDR", Address.parse, "in place of MODEL, an attention service or a node to fetch from"
    )
    listen: Address = _listen_flag()
    stream_listen: Address | None = flag(
        "ADDR", Address.parse, "the fast Exchange port; by default a free one"
    )
    share_folder: str | None = flag(
        "FOLDER",
        parse.not_empty,
        "for the socket that shares the experts' memory with another container on this host",
    )
    name: str | None = flag("NAME", str, "by default the host's name and the port")
    numa_node: int | None = flag(
        "N", parse.whole(0, 1023), "use only this NUMA node's cores and memory"
    )
    threads: int | None = threads_flag()
    layers: range | None = flag("A-B", parse.layers, "hold only these layers, counted from 0")
    capacity: CapacityConfig = CapacityConfig()
    disk: ExpertDiskConfig = ExpertDiskConfig()
    operations: OperationsConfig = OperationsConfig()
    log: LogConfig = LogConfig()
    credentials: ServerCredentials = ServerCredentials()

    def __post_init__(self) -> None:
        if (self.model is None) == (self.from_ is None):
            raise MoesplitError(
                "give either MODEL, or --from with the address of a service that has it"
            )


@dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    model: str = model_argument()
    listen: Address = _listen_flag()
    experts: tuple[Address | str, ...] | None = flag(
        "ADDR,…", parse.list_of(parse.expert_source), f"the expert nodes: {NODE_SOURCES}"
    )
    accept_nodes: bool = _accept_nodes_flag()
    threads: int | None = threads_flag()
    engine: EngineConfig = EngineConfig()
    offer: OfferConfig = OfferConfig()
    sampling: SamplingConfig = SamplingConfig()
    fleet: FleetConfig = FleetConfig()
    recovery_wait: float = _recovery_wait_flag()
    operations: OperationsConfig = OperationsConfig()
    log: LogConfig = LogConfig()
    credentials: ServerCredentials = ServerCredentials()

    def __post_init__(self) -> None:
        if not (self.experts or self.accept_nodes):
            raise MoesplitError("--experts ADDR,… is required, unless --accept-nodes is given")
        check_joining(self.accept_nodes, self.listen, self.credentials)


@dataclass(frozen=True, kw_only=True)
class GatewayConfig:
    attention: tuple[Address, ...] = flag(
        "ADDR,…", parse.list_of(Address.parse), "the attention services", required=True
    )
    http: HttpConfig = HttpConfig()
    drain_wait: float = drain_wait_flag()
    log: LogConfig = LogConfig()
    credentials: ClientCredentials = ClientCredentials()


@dataclass(frozen=True, kw_only=True)
class ServeConfig:
    model: str = model_argument()
    http: HttpConfig = HttpConfig()
    grpc_port: int = flag("PORT", parse.port, "for the Inference service", str(GRPC_PORT))
    experts: tuple[Address | str, ...] | None = own_experts_flag()
    accept_nodes: bool = _accept_nodes_flag()
    threads: int | None = threads_flag()
    capacity: CapacityConfig = CapacityConfig()
    engine: EngineConfig = EngineConfig()
    offer: OfferConfig = OfferConfig()
    sampling: SamplingConfig = SamplingConfig()
    fleet: FleetConfig = FleetConfig()
    recovery_wait: float = _recovery_wait_flag()
    operations: OperationsConfig = OperationsConfig()
    log: LogConfig = LogConfig()
    credentials: ServerCredentials = ServerCredentials()

    @property
    def holds_all_experts(self) -> bool:
        """Whether this machine's memory must have room for the whole model."""
        return not (self.experts or self.accept_nodes or self.capacity.memory)
