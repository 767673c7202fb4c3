"""The configuration of the commands that do one job and end."""

from dataclasses import dataclass

from moesplit.bench.cases import CASES
from moesplit.config import parse
from moesplit.config.flag import argument, flag
from moesplit.config.groups import (
    GRPC_PORT,
    HTTP_PORT,
    CapacityConfig,
    ClientCredentials,
    EngineConfig,
    FleetConfig,
    api_key_flag,
    context_flag,
    device_experts_flag,
    draft_flag,
    image_tokens_flag,
    kv_tokens_flag,
    kv_type_flag,
    mmproj_flag,
    model_argument,
    own_experts_flag,
    state_memory_flag,
    stream_experts_flag,
    threads_flag,
)
from moesplit.conversion import FILE_TYPES
from moesplit.net.address import LOOPBACK, Address
from moesplit.sizes import parse_size


@dataclass(frozen=True, kw_only=True)
class GatewayAccess:
    """What a command needs to call a gateway."""

    api_key: str | None = api_key_flag()
    https_ca: str | None = flag(
        "FILE",
        parse.not_empty,
        "who signed the gateway's certificate; by default the system's list",
    )


@dataclass(frozen=True, kw_only=True)
class ChatConfig:
    question: str | None = argument("to answer once, with any piped text", is_optional=True)
    url: str = flag("URL", str.strip, "the gateway", f"http://{LOOPBACK}:{HTTP_PORT}")
    access: GatewayAccess = GatewayAccess()
    model: str | None = flag(
        "NAME", parse.name, "if the gateway has several", variable="CHAT_MODEL"
    )
    system: str | None = flag("TEXT", str, "a system message")
    image: str | None = flag("FILE", str, "an image for the first message")
    temperature: float = flag("T", parse.from_zero, "0 always takes the likeliest token", "0.7")


@dataclass(frozen=True, kw_only=True)
class StatusConfig:
    attention: Address | None = flag(
        "ADDR", Address.parse, f"the attention service; by default {LOOPBACK}:{GRPC_PORT}"
    )
    url: str | None = flag(
        "URL", parse.not_empty, "a gateway to ask instead", variable="STATUS_URL"
    )
    access: GatewayAccess = GatewayAccess()
    json: bool | None = flag("", parse.switch, "print JSON")
    credentials: ClientCredentials = ClientCredentials()


@dataclass(frozen=True, kw_only=True)
class RatesConfig:
    """What the estimate of speed rests on."""

    node_rates: tuple[float, float] | None = flag(
        "GB/S,GOP/S", parse.rates, "a node's reads and int8 arithmetic; by default this machine's"
    )
    device_rates: tuple[float, float] | None = flag(
        "GB/S,GOP/S", parse.rates, "the same for attention; by default this machine's, or a GPU's"
    )
    link_speed: float = flag("GBIT/S", parse.rate, "of the attention machine's network", "10")
    round_trip: float = flag("MS", parse.from_zero, "of that network, as ping gives it", "0.1")


@dataclass(frozen=True, kw_only=True)
class PlanConfig:
    model: str = model_argument()
    context: int | None = context_flag()
    kv_tokens: int | None = kv_tokens_flag()
    kv_type: str = kv_type_flag()
    state_memory: int | None = state_memory_flag()
    device_experts: int | str = device_experts_flag()
    stream_experts: str = stream_experts_flag()
    draft: str = draft_flag()
    mmproj: str | None = mmproj_flag()
    image_tokens: int | None = image_tokens_flag()
    nodes: tuple[tuple[int, float], ...] | None = flag(
        "SIZE,…", parse.sized_nodes, "nodes to imagine, by memory and weight, such as 64G,3x128G:2"
    )
    experts: tuple[Address | str, ...] | None = flag(
        "ADDR,…",
        parse.list_of(parse.expert_source),
        "running nodes to ask instead; by default there is one, here",
    )
    device_memory: int | None = flag(
        "SIZE", parse_size, "of the GPU for attention; by default that runs on this machine's CPU"
    )
    fleet: FleetConfig = FleetConfig()
    rates: RatesConfig = RatesConfig()
    credentials: ClientCredentials = ClientCredentials()


@dataclass(frozen=True, kw_only=True)
class ConvertConfig:
    source: str = argument("a folder, or a Hugging Face name")
    out: str = argument("the GGUF file to write")
    type: str = flag("TYPE", parse.one_of(*FILE_TYPES), ", ".join(FILE_TYPES), FILE_TYPES[0])


@dataclass(frozen=True, kw_only=True)
class BenchConfig:
    model: str = model_argument()
    cases: tuple[str, ...] = flag(
        "CASE,…", parse.list_of(parse.one_of(*CASES)), "what to time", ",".join(CASES)
    )
    rounds: int = flag("N", parse.whole(1, 1000), "runs of each case, whose median counts", "3")
    report: str | None = flag(
        "FILE", parse.not_empty, "also write the hardware and the results, as JSON"
    )
    experts: tuple[Address | str, ...] | None = own_experts_flag()
    threads: int | None = threads_flag()
    capacity: CapacityConfig = CapacityConfig()
    engine: EngineConfig = EngineConfig()
    fleet: FleetConfig = FleetConfig()
    credentials: ClientCredentials = ClientCredentials()
