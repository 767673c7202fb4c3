"""The attention service's Prometheus metrics."""

from collections.abc import Callable, Iterator

from prometheus_client.core import Metric

from attention_service.engine.engine import Engine
from attention_service.fleet.fleet import Fleet
from attention_service.fleet.report import fleet_metrics
from attention_service.images.vision import NoVision, Vision
from attention_service.runner.tactics import TacticalRunner
from attention_service.scheduling.disk_threads import DiskThreads
from moesplit.net.metrics_server import metric
from moesplit.v1 import inference_pb2 as pb


def _device_expert_metrics(experts: pb.DeviceExperts) -> Iterator[Metric]:
    for name, meaning, value in (
        ("slots", "Experts that the device's cache has room for", experts.slots),
        ("hits_total", "Choices in that cache, by the tokens that need logits", experts.hits),
        ("misses_total", "Those that were not", experts.misses),
        ("fills_total", "Experts that have replaced others there", experts.fills),
        ("filled_bytes_total", "The size of those", experts.filled_bytes),
        ("streamed_bytes_total", "Copied to the device for prompts", experts.streamed_bytes),
        ("pinned_ratio", "The share of experts in local nodes' pinned memory", experts.pinned),
    ):
        yield metric(f"device_expert_{name}", meaning, value)


def _disk_metrics(disk: DiskThreads) -> Iterator[Metric]:
    for name, meaning, value in (
        ("bytes", "The size of the prefixes on disk", disk.cache.size_bytes),
        ("written_bytes_total", "Pages and snapshots written there", disk.written_bytes),
        ("read_bytes_total", "Those read back", disk.read_bytes),
        ("failures_total", "Writes that failed, and entries found damaged or gone", disk.failures),
    ):
        yield metric(f"prefix_disk_{name}", meaning, value)


def metrics_of(
    engine: Engine,
    steps: TacticalRunner,
    fleet: Fleet,
    device_experts: Callable[[], pb.DeviceExperts],
    vision: Vision | NoVision,
) -> Iterator[Metric]:
    if isinstance(vision, Vision):
        encoder = vision.encoder
        yield metric("encoded_images_total", "Images that were encoded", encoder.encoded_images)
        yield metric("encoder_seconds_total", "The time that those took", encoder.seconds)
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
    for name, meaning, counts in (
        ("drafted", "Guessed tokens that were run", scheduler.drafting.drafted),
        ("accepted", "Guessed tokens that were right", scheduler.drafting.accepted),
    ):
        yield metric(f"{name}_tokens_total", meaning, counts.total())
        by_source = {(source,): count for source, count in counts.items()}
        yield metric(f"source_{name}_tokens_total", f"{meaning}, by source", by_source, "source")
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
    if windows := scheduler.windows:
        yield metric("window_pages", "Pages of the layers with a window", windows.count)
        yield metric("window_pages_used", "Those that requests hold", windows.used)
    if scheduler.disk:
        yield from _disk_metrics(scheduler.disk.threads)
    yield metric("halved_steps_total", "Steps that ran as two halves", steps.halved_steps)
    yield from _device_expert_metrics(device_experts())
    yield from engine.latencies.collect()
    yield from fleet_metrics(fleet)
