"""A node's Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client.core import Metric

from expert_service.fetched_store import FetchedStore
from expert_service.loader import ExpertLoader
from expert_service.server import ExpertService
from expert_service.store import ExpertStore
from moesplit.net.metrics_server import metric


def collect(store: ExpertStore, loader: ExpertLoader, service: ExpertService) -> Iterator[Metric]:
    native = store.native
    limiters = service.thin_limiter, service.grpcio_limiter
    tokens = {
        (layer, expert): count
        for layer in store.layers
        for expert, count in enumerate(native.token_counts(layer))
        if count
    }
    yield metric(
        "expert_tokens_total", "Tokens that each expert has computed", tokens, "layer", "expert"
    )
    yield metric(
        "expert_busy_seconds_total",
        "Time in exchanges, without waiting or spinning",
        native.busy_ns / 1e9,
    )
    yield metric("expert_exchanges_total", "Exchanges computed", native.exchanges)
    yield metric(
        "expert_file_reads_total",
        "Experts that an exchange read from the file",
        native.experts_from_file,
    )
    yield metric("expert_resident", "Experts in memory", int(loader.resident.sum()))
    yield metric("expert_resident_bytes", "Their memory", loader.resident_bytes)
    yield metric(
        "expert_capacity_bytes", "The most memory that experts may take", loader.memory_bytes
    )
    yield metric("expert_loading", "1 while experts are on their way into memory", loader.loading)
    yield metric("expert_clients", "Attention services that use this node", loader.clients)
    yield metric("expert_streams", "Connections and calls for Exchange", sum(map(len, limiters)))
    yield metric(
        "expert_streams_ejected_total",
        "Those thrown out to make room",
        sum(each.evictions for each in limiters),
    )
    if isinstance(store, FetchedStore):
        yield metric("expert_fetched_bytes_total", "From the source", store.source.fetched_bytes)
        yield metric(
            "expert_fetch_retries_total", "Reads that were sent again", store.source.retries
        )
        yield metric("expert_disk_bytes", "What the disk cache holds", store.disk.size_bytes)
