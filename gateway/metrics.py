"""What the gateway counts, for Prometheus."""

from prometheus_client import CollectorRegistry, Counter, ProcessCollector

from moesplit.net.latencies import Latencies

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)
GENERATIONS = Counter(
    "moesplit_http_generations",
    "Generation requests, by their status",
    ["status"],
    registry=REGISTRY,
)
TOOL_CALLS = Counter(
    "moesplit_tool_calls",
    "Calls that the model wrote: exact, repaired, to an unknown_tool, or returned as text",
    ["outcome"],
    registry=REGISTRY,
)
TOOL_REPAIRS = Counter(
    "moesplit_tool_repairs",
    "Slips that were mended: marker, name, arguments, in_reasoning or stray_marker",
    ["kind"],
    registry=REGISTRY,
)
KEY_REQUESTS = Counter(
    "moesplit_key_requests", "Requests that reached a model", ["key"], registry=REGISTRY
)
KEY_TOKENS = Counter(
    "moesplit_key_tokens",
    "Tokens in prompts, those of them that were cached, and those generated",
    ["key", "kind"],
    registry=REGISTRY,
)
LATENCIES = Latencies("moesplit_http")
REGISTRY.register(LATENCIES)
