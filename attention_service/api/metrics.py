"""The attention service's Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client.core import Metric

from attention_service.engine.engine import Engine
from attention_service.fleet.fleet import Fleet
from attention_service.fleet.report import fleet_metrics
from moesplit.net.metrics_server import metric


def metrics_of(engine: Engine, fleet: Fleet) -> Iterator[Metric]:
    totals = engine.totals
    scheduler = engine.scheduler
    pool = engine.scheduler.pool
    yield metric("requests", "Requests running or waiting", engine.requests)
    yield metric(
        "requests_failed_total", "Requests that ended in an error, not cancelled", totals.failures
    )
    yield metric(
        "computed_tokens_total", "Tokens that have been through the model", totals.computed_tokens
    )
    yield metric("generated_tokens_total", "Tokens sampled", totals.generated_tokens)
    yield metric(
        "step_seconds_total", "Time in steps, that of the experts included", totals.times.whole_s
    )
    yield metric("requests_running", "Requests that hold KV pages", scheduler.running)
    yield metric("cached_tokens_total", "Prompt tokens found in the cache", scheduler.cached_tokens)
    yield metric("drafted_tokens_total", "Guessed tokens that were run", totals.drafted_tokens)
    yield metric("accepted_tokens_total", "Guessed tokens that were right", totals.accepted_tokens)
    yield metric(
        "preemptions_total", "Times that a request gave up its pages", scheduler.preemptions
    )
    yield metric("kv_pages", "Pages in the KV cache", pool.count)
    yield metric("kv_pages_used", "Pages that requests hold", pool.used)
    yield metric("kv_pages_cached", "Pages that only the prefix cache keeps", pool.cached)
    states = scheduler.states
    if states.count:
        yield metric("states", "Recurrent states that there is memory for", states.count)
        yield metric("states_used", "States that requests hold", states.used)
        yield metric("states_cached", "Snapshots that only the prefix cache keeps", states.cached)
    yield from fleet_metrics(fleet)
