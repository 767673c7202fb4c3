"""The flags that several commands take. docs/commands.md explains each."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from moesplit.config import parse
from moesplit.config.flag import argument, flag
from moesplit.errors import MoesplitError
from moesplit.net.address import LOOPBACK, Address
from moesplit.sizes import parse_size
from moesplit.wire.request_limits import SAMPLING_RANGES

if TYPE_CHECKING:
    from moesplit.net.security import Security

HTTP_PORT = 8000
GRPC_PORT = 50051
MAX_STEP_TOKENS = 16384
NODE_SOURCES = "addresses, DNS names with a port, or @FILE"


def model_argument(is_optional: bool = False) -> Any:
    text = "a GGUF file, a folder, or a Hugging Face name, such as NAME or NAME:Q4_K_M"
    return argument(text, is_optional)


def threads_flag() -> Any:
    return flag("N", parse.whole(1, 1024), "by default one for each usable physical core")


def drain_wait_flag() -> Any:
    return flag("S", parse.seconds, "the most seconds from SIGTERM to stopping", "25")


def api_key_flag() -> Any:
    return flag("KEY", parse.api_keys, "of the HTTP API; a server takes several, with commas")


def own_experts_flag() -> Any:
    return flag(
        "ADDR,…",
        parse.list_of(parse.own_source),
        f"running nodes to use instead of a local one: {NODE_SOURCES}; "
        f"add `{parse.LOCAL}` for both",
    )


def kv_tokens_flag() -> Any:
    return flag("N", parse.tokens, "tokens in the KV cache; by default sized from the memory")


def stream_experts_flag() -> Any:
    return flag(
        "WHEN",
        parse.one_of("auto", "always", "never"),
        "copy a prompt's experts to the GPU: auto where that measures faster, always or never",
        "auto",
    )


def kv_type_flag() -> Any:
    return flag("TYPE", parse.one_of("f16", "q8"), "f16, or q8 for half the memory", "f16")


def state_memory_flag() -> Any:
    return flag(
        "SIZE",
        parse_size,
        "for a recurrent model's states and snapshots; by default a quarter of what is spare",
    )


def context_flag() -> Any:
    return flag(
        "N", parse.tokens, "tokens in one request; by default the model's, if the cache fits it"
    )


def device_experts_flag() -> Any:
    return flag(
        "SIZE",
        parse.size_or_auto,
        "a GPU's memory for a cache of experts: auto for what is spare, a size, or 0 for none",
        parse.AUTO,
    )


@dataclass(frozen=True, kw_only=True)
class HttpConfig:
    host: str = flag("HOST", parse.host, "the address to listen on", LOOPBACK)
    port: int = flag("PORT", parse.port, "for HTTP; 0 takes a free one", str(HTTP_PORT))
    api_key: str | None = api_key_flag()
    chat_template: str | None = flag(
        "FILE", parse.not_empty, "Jinja to use instead of the model's own"
    )
    cors_origins: tuple[str, ...] | None = flag(
        "URL,…", parse.web_names, "the web pages that may call, or *"
    )
    allowed_hosts: tuple[str, ...] | None = flag(
        "NAME,…", parse.web_names, "on loopback, further names in the Host header, or *"
    )


@dataclass(frozen=True, kw_only=True)
class CapacityConfig:
    """What an expert node offers to the placement."""

    memory: int | None = flag(
        "SIZE",
        parse_size,
        "the node's budget, such as 64G; by default nine tenths of what there is",
    )
    weight: float | None = flag(
        "W", parse.weight, "the node's share of the work, where 1 is usual; by default by its speed"
    )


@dataclass(frozen=True, kw_only=True)
class ExpertDiskConfig:
    """Of a node without the file."""

    cache_dir: str | None = flag(
        "FOLDER", parse.not_empty, "with --from, for the fetched experts; by default MOESPLIT_CACHE"
    )
    cache_size: int | None = flag(
        "SIZE", parse_size, "the most that they take; by default nine tenths of the free space"
    )


@dataclass(frozen=True, kw_only=True)
class PrefixDiskConfig:
    cache_dir: str | None = flag(
        "FOLDER", parse.not_empty, "keep computed prompts there too, so that they survive a restart"
    )
    cache_size: int | None = flag(
        "SIZE", parse_size, "the most that they take; by default half of the free space"
    )

    def __post_init__(self) -> None:
        if self.cache_size and not self.cache_dir:
            raise MoesplitError("--cache-size needs --cache-dir")


@dataclass(frozen=True, kw_only=True)
class FleetConfig:
    """How an attention service spreads the experts over its nodes."""

    replicas: int = flag("N", parse.whole(1, 8), "how many nodes keep each expert in memory", "1")
    split: str | None = flag(
        "HOW",
        parse.one_of("experts", "width"),
        "give each node some experts, or a strip of the width of all",
    )
    wire: str = flag(
        "FORM",
        parse.one_of("auto", "exact", "compact"),
        "auto is exact on this host, and compact beyond",
        "auto",
    )

    def __post_init__(self) -> None:
        if self.by_width and self.replicas > 1:
            raise MoesplitError(
                "--split width keeps one copy of each strip, so it takes no --replicas"
            )

    @property
    def by_width(self) -> bool:
        return self.split == "width"


@dataclass(frozen=True, kw_only=True)
class CacheConfig:
    """The sizes that an attention service's memory must hold. None leaves one to the memory."""

    context: int | None = context_flag()
    kv_tokens: int | None = kv_tokens_flag()
    kv_type: str = kv_type_flag()
    state_memory: int | None = state_memory_flag()
    chunk_tokens: int | None = flag(
        "N",
        parse.whole(1, MAX_STEP_TOKENS),
        "the most tokens in one step; by default from 512 up, to suit the model and the device",
    )
    device_experts: int | str = device_experts_flag()
    stream_experts: str = stream_experts_flag()


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    device: str = flag(
        "DEVICE", parse.device, "auto, cpu, or a torch device such as cuda:0", "auto"
    )
    backend: str = flag(
        "NAME", parse.one_of("auto", "native", "torch"), "auto, native or torch", "auto"
    )
    plain_ops: tuple[str, ...] | None = flag(
        "NAME,…",
        parse.list_of(parse.not_empty),
        "GPU kernels to do without: all, graphs, an op such as attention, or a type such as Q4_K",
    )
    tune_time: float = flag(
        "S",
        parse.seconds,
        "the most seconds for timing a GPU's tile sizes; 0 takes the default tiles",
        "120",
    )
    cache: CacheConfig = CacheConfig()
    disk: PrefixDiskConfig = PrefixDiskConfig()
    overlap: str = flag(
        "WHEN",
        parse.one_of("auto", "always", "never"),
        "run a step as two halves, one in attention and one at the nodes: auto, always or never",
        "auto",
    )
    step_time: float = flag(
        "S", parse.seconds, "seconds that a step may take for prompts while others decode", "0.3"
    )
    draft_tokens: int = flag(
        "N",
        parse.whole(0, 64),
        "the most tokens guessed for a request in one step; 0 turns speculation off",
        "15",
    )


_FILES_OWN = "for requests that set none; by default the file's"


def _sampling_flag(name: str, metavar: str, text: str = _FILES_OWN) -> Any:
    return flag(metavar, parse.number(*SAMPLING_RANGES[name]), text)


@dataclass(frozen=True, kw_only=True)
class SamplingConfig:
    temperature: float | None = _sampling_flag("temperature", "T")
    top_k: int | None = flag("K", parse.whole(0, 2**32 - 1), _FILES_OWN)
    top_p: float | None = _sampling_flag("top_p", "P")
    min_p: float | None = _sampling_flag("min_p", "P")
    repetition_penalty: float | None = _sampling_flag("repetition_penalty", "X")
    presence_penalty: float | None = _sampling_flag(
        "presence_penalty", "X", "for requests that set none"
    )
    frequency_penalty: float | None = _sampling_flag(
        "frequency_penalty", "X", "for requests that set none"
    )


@dataclass(frozen=True, kw_only=True)
class OperationsConfig:
    metrics_listen: Address | None = flag(
        "ADDR", Address.parse, "a plain HTTP port for /health and /metrics"
    )
    drain_wait: float = drain_wait_flag()


@dataclass(frozen=True, kw_only=True, repr=False)
class ClientCredentials:
    token: str | None = flag("TOKEN", parse.not_empty, "the shared secret of every gRPC call")
    tls_cert: str | None = flag(
        "FILE", parse.not_empty, "this process's certificate; with it, gRPC ports speak TLS"
    )
    tls_key: str | None = flag("FILE", parse.not_empty, "that certificate's private key")
    tls_ca: str | None = flag(
        "FILE", parse.not_empty, "connect with TLS, to servers that this authority has signed"
    )
    tls_name: str | None = flag(
        "NAME", parse.not_empty, "the name in servers' certificates, if not the one connected to"
    )

    def load(self) -> "Security":
        """Reads and checks the files."""
        from moesplit.net.security import Security  # it imports grpc, which `serve` does without

        return Security(**asdict(self))


@dataclass(frozen=True, kw_only=True, repr=False)
class ServerCredentials(ClientCredentials):
    tls_client_ca: str | None = flag(
        "FILE", parse.not_empty, "accept only clients that this authority has signed"
    )
