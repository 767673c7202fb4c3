"""What the gateway counts, for Prometheus."""

from prometheus_client import CollectorRegistry, Counter, ProcessCollector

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
