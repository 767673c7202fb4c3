"""The flags that several commands take. docs/commands.md explains each."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from moesplit.config import parse
from moesplit.config.flag import argument, flag
from moesplit.errors import MoesplitError
from moesplit.host import process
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
    return flag("TYPE", parse.kv_type, "f16, or q8 for half the memory", "f16")


def draft_flag() -> Any:
    return flag(
        "SOURCE",
        parse.one_of("auto", "ngram", "model", "off"),
        "where guesses come from: auto, ngram, model (its prediction block) or off",
        "auto",
    )


def mmproj_flag() -> Any:
    return flag("FILE", str, "the encoder for images, or off; by default one beside the model")


def image_tokens_flag() -> Any:
    text = "the most tokens for an image; by default 4096, or 280 in Gemma"
    return flag("N", parse.whole(16, 16384), text)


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
    chat_port: int | None = flag("PORT", parse.port, "for chat over gRPC; by default there is none")
    https_cert: str | None = flag("FILE", parse.not_empty, "a certificate; with it, both speak TLS")
    https_key: str | None = flag("FILE", parse.not_empty, "that certificate's private key")
    api_key: str | None = api_key_flag()
    api_key_file: str | None = flag("FILE", parse.not_empty, "further keys, as lines of [NAME] KEY")
    chat_template: str | None = flag(
        "FILE", parse.not_empty, "Jinja to use instead of the model's own"
    )
    cors_origins: tuple[str, ...] | None = flag(
        "URL,…", parse.web_names, "the web pages that may call, or *"
    )
    allowed_hosts: tuple[str, ...] | None = flag(
        "NAME,…", parse.web_names, "on loopback, further names in the Host header, or *"
    )

    def __post_init__(self) -> None:
        if bool(self.https_cert) != bool(self.https_key):
            raise MoesplitError("--https-cert and --https-key go together")

    @property
    def has_keys(self) -> bool:
        return bool(self.api_key or self.api_key_file)

    @property
    def scheme(self) -> str:
        return "https" if self.https_cert else "http"


@dataclass(frozen=True, kw_only=True)
class LogConfig:
    log_level: str = flag(
        "LEVEL",
        parse.one_of("debug", "info", "warning", "error"),
        "debug, info, warning or error",
        "info",
    )
    log_format: str = flag("FORM", parse.one_of("text", "json"), "text or json", "text")


@dataclass(frozen=True, kw_only=True)
class OfferConfig:
    """What an attention service shows to its clients, and allows them."""

    alias: str | None = flag("NAME", parse.name, "the model's name; by default the file's own")
    max_output_tokens: int | None = flag(
        "N", parse.output_tokens, "the most tokens in any answer; by default the context decides"
    )
    mmproj: str | None = mmproj_flag()
    image_tokens: int | None = image_tokens_flag()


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
    draft: str = draft_flag()
    draft_tokens: int = flag(
        "N",
        parse.whole(0, 64),
        "the most tokens guessed for a request in one step; 0 turns speculation off",
        "15",
    )

    def drafts_from(self, source: str) -> bool:
        return self.draft in ("auto", source) and self.draft_tokens > 0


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
    penalty_last_n: int | None = flag(
        "N", parse.last_n, "the last tokens that the penalties look at, or -1 for all"
    )
    dry_multiplier: float | None = _sampling_flag(
        "dry_multiplier", "X", "of DRY; by default 0, off"
    )
    dry_base: float | None = _sampling_flag("dry_base", "X", "by default 1.75")
    dry_allowed_length: int | None = flag("N", parse.whole(0, 2**31 - 1), "by default 2")
    dry_penalty_last_n: int | None = flag("N", parse.last_n, "by default -1, for all")


@dataclass(frozen=True, kw_only=True)
class OperationsConfig:
    metrics_listen: Address | None = flag(
        "ADDR", Address.parse, "a plain HTTP port for /health and /metrics"
    )
    drain_wait: float = drain_wait_flag()


@dataclass(frozen=True, kw_only=True, repr=False)
class ClientCredentials:
    token: str | None = flag("TOKEN", parse.not_empty, "the shared secret of every gRPC call")
    token_file: str | None = flag(
        "FILE", parse.not_empty, "tokens, one to a line: the first is sent, and all are accepted"
    )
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
        """Reads and checks the files. A service does so again on SIGHUP."""
        from moesplit.net.security import Security  # it imports grpc, which `serve` does without

        security = Security(**asdict(self))
        process.on_sighup(security.reload)
        return security


@dataclass(frozen=True, kw_only=True, repr=False)
class ServerCredentials(ClientCredentials):
    tls_client_ca: str | None = flag(
        "FILE", parse.not_empty, "accept only clients that this authority has signed"
    )

    @property
    def is_guarded(self) -> bool:
        return bool(self.token or self.token_file or self.tls_client_ca)
