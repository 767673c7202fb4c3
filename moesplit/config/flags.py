"""Every command's flags."""

from moesplit.bench.cases import CASES
from moesplit.config import parse
from moesplit.config.flag import Flag
from moesplit.net.address import LOOPBACK, Address
from moesplit.sizes import parse_size
from moesplit.wire.request_limits import SAMPLING_RANGES

FILE_TYPES = ("Q8_0", "Q4_0", "BF16", "F16", "F32")

_PORT, _TOKENS = parse.whole(0, 65535), parse.whole(2, 1 << 26)

LISTEN = Flag("listen", "ADDR", Address.parse, "HOST:PORT or unix:PATH for gRPC", required=True)
THREADS = Flag("threads", "N", parse.whole(1, 1024), "by default one for each usable physical core")
HOST = Flag(
    "host",
    "HOST",
    lambda text: parse.not_empty(text.strip("[] ")),
    "the address to listen on",
    LOOPBACK,
)
PORT = Flag("port", "PORT", _PORT, "for HTTP; 0 takes a free one", "8000")
GRPC_PORT = Flag("grpc-port", "PORT", _PORT, "for the Inference service", "50051")
API_KEY = Flag(
    "api-key", "KEY", parse.not_empty, "of the HTTP API; a server takes several, with commas"
)
ATTENTION = Flag(
    "attention", "ADDR,…", parse.list_of(Address.parse), "the attention services", required=True
)
_NAMES = parse.list_of(lambda text: text.strip().rstrip("/").lower())
GATEWAY = (
    Flag("chat-template", "FILE", parse.not_empty, "Jinja to use instead of the model's own"),
    Flag("cors-origins", "URL,…", _NAMES, "the web pages that may call, or *"),
    Flag("allowed-hosts", "NAME,…", _NAMES, "on loopback, further names in the Host header, or *"),
)
_SOURCES = "addresses, DNS names with a port, or @FILE"
EXPERTS = Flag(
    "experts",
    "ADDR,…",
    parse.list_of(parse.expert_source),
    f"the expert nodes: {_SOURCES}",
    required=True,
)
OWN_EXPERTS = Flag(
    "experts",
    "ADDR,…",
    parse.list_of(parse.own_source),
    f"running nodes to use instead of a local one: {_SOURCES}; add `{parse.LOCAL}` for both",
)

NODE = (
    Flag("stream-listen", "ADDR", Address.parse, "the fast Exchange port; by default a free one"),
    Flag("name", "NAME", str, "by default the host's name and the port"),
    Flag("numa-node", "N", parse.whole(0, 1023), "use only this NUMA node's cores and memory"),
)
SHARE = (
    Flag(
        "memory",
        "SIZE",
        parse_size,
        "the node's budget, such as 64G; by default nine tenths of what there is",
    ),
    Flag("weight", "W", parse.weight, "the node's share of the work, relative to others", "1"),
)
SPREAD = (
    Flag("replicas", "N", parse.whole(1, 8), "how many nodes keep each expert in memory", "1"),
    Flag(
        "split",
        "HOW",
        parse.one_of("experts", "width"),
        "give each node some experts, or a strip of the width of all",
    ),
    Flag(
        "wire",
        "FORM",
        parse.one_of("auto", "exact", "compact"),
        "auto is exact on this host, and compact beyond",
        "auto",
    ),
)
RECOVERY_WAIT = Flag(
    "recovery-wait",
    "S",
    parse.seconds,
    "seconds that requests wait while some expert has no node",
    "10",
)
OPERATION = (
    Flag("metrics-listen", "ADDR", Address.parse, "a plain HTTP port for /health and /metrics"),
    Flag("drain-wait", "S", parse.seconds, "the most seconds from SIGTERM to stopping", "25"),
)
CLIENT_SECURITY = (
    Flag("token", "TOKEN", parse.not_empty, "the shared secret of every gRPC call"),
    Flag(
        "tls-cert",
        "FILE",
        parse.not_empty,
        "this process's certificate; with it, gRPC ports speak TLS",
    ),
    Flag("tls-key", "FILE", parse.not_empty, "that certificate's private key"),
    Flag(
        "tls-ca",
        "FILE",
        parse.not_empty,
        "connect with TLS, to servers that this authority has signed",
    ),
    Flag(
        "tls-name",
        "NAME",
        parse.not_empty,
        "the name in servers' certificates, if not the one connected to",
    ),
)
SECURITY = (
    *CLIENT_SECURITY,
    Flag(
        "tls-client-ca",
        "FILE",
        parse.not_empty,
        "accept only clients that this authority has signed",
    ),
)
KV_TYPE = Flag(
    "kv-type", "TYPE", parse.one_of("f16", "q8"), "f16, or q8 for half the memory", "f16"
)
STATE_MEMORY = Flag(
    "state-memory",
    "SIZE",
    parse_size,
    "for a recurrent model's states and snapshots; by default a quarter of what is spare",
)
PLAN = (
    KV_TYPE,
    STATE_MEMORY,
    Flag(
        "nodes",
        "SIZE,…",
        parse.sized_nodes,
        "nodes to imagine, by memory and weight, such as 64G,3x128G:2",
    ),
    Flag(
        "experts",
        "ADDR,…",
        EXPERTS.parse,
        "running nodes to ask instead; by default there is one, here",
    ),
    Flag(
        "device-memory",
        "SIZE",
        parse_size,
        "of the GPU for attention; by default that runs on this machine's CPU",
    ),
)
STATUS = (
    Flag(
        "attention",
        "ADDR",
        Address.parse,
        "the attention service",
        f"{LOOPBACK}:{GRPC_PORT.default}",
    ),
    Flag("json", "", parse.switch, "print JSON"),
)
LAYERS = Flag("layers", "A-B", parse.layers, "hold only these layers, counted from 0")
ENGINE = (
    Flag(
        "device",
        "DEVICE",
        lambda text: parse.not_empty(text).lower(),
        "auto, cpu, or a torch device such as cuda:0",
        "auto",
    ),
    Flag(
        "backend", "NAME", parse.one_of("auto", "native", "torch"), "auto, native or torch", "auto"
    ),
    Flag(
        "plain-ops",
        "NAME,…",
        parse.list_of(parse.not_empty),
        "GPU kernels to do without: all, graphs, an op such as attention, or a type such as Q4_K",
    ),
    Flag(
        "tune-time",
        "S",
        parse.seconds,
        "the most seconds for timing a GPU's tile sizes; 0 takes the default tiles",
        "120",
    ),
    Flag(
        "context",
        "N",
        _TOKENS,
        "tokens in one request; by default the model's, if the cache fits it",
    ),
    Flag("kv-tokens", "N", _TOKENS, "tokens in the KV cache; by default sized from the memory"),
    KV_TYPE,
    STATE_MEMORY,
    Flag(
        "chunk-tokens",
        "N",
        parse.whole(1, 4096),
        "the most tokens in one step; by default 512 to 4096, to suit the model",
    ),
    Flag(
        "step-time",
        "S",
        parse.seconds,
        "seconds that a step may take for prompts while others decode",
        "0.3",
    ),
    Flag(
        "draft-tokens",
        "N",
        parse.whole(0, 64),
        "the most tokens guessed for a request in one step; 0 turns speculation off",
        "15",
    ),
)
_UNSET = "for requests that set none; by default the file's"
SAMPLING = (
    Flag("temperature", "T", parse.from_zero, _UNSET),
    Flag("top-k", "K", parse.whole(0, 2**32 - 1), _UNSET),
    *(
        Flag(name.replace("_", "-"), metavar, parse.number(*SAMPLING_RANGES[name]), text)
        for name, metavar, text in (
            ("top_p", "P", _UNSET),
            ("min_p", "P", _UNSET),
            ("repetition_penalty", "X", _UNSET),
            ("presence_penalty", "X", "for requests that set none"),
            ("frequency_penalty", "X", "for requests that set none"),
        )
    ),
)
URL = Flag("url", "URL", str.strip, "the gateway", f"http://{LOOPBACK}:{PORT.default}")
CHAT = (
    URL,
    API_KEY,
    Flag("system", "TEXT", str, "a system message"),
    Flag("temperature", "T", parse.from_zero, "0 always takes the likeliest token", "0.7"),
)
TYPE = Flag("type", "TYPE", parse.one_of(*FILE_TYPES), ", ".join(FILE_TYPES), FILE_TYPES[0])
BENCH = (
    Flag(
        "cases",
        "CASE,…",
        parse.list_of(parse.one_of(*CASES)),
        "what to time",
        ",".join(CASES),
    ),
    Flag("rounds", "N", parse.whole(1, 1000), "runs of each case, whose median counts", "3"),
    Flag("report", "FILE", parse.not_empty, "also write the hardware and the results, as JSON"),
)
