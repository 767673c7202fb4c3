"""The engine's counters, for GetStatus."""

from attention_service.engine.engine import Engine
from attention_service.scheduling.pages import PagePool
from attention_service.scheduling.states import StatePool
from moesplit.v1 import inference_pb2 as pb


def _use_of(pool: PagePool | StatePool) -> pb.CacheUse:
    return pb.CacheUse(capacity=pool.count, used=pool.used, cached=pool.cached)


def activity_of(engine: Engine, instance_id: str, uptime_s: float) -> pb.Activity:
    totals = engine.totals
    times = engine.totals.times
    scheduler = engine.scheduler
    return pb.Activity(
        instance_id=instance_id,
        uptime_s=uptime_s,
        requests=engine.requests,
        requests_running=scheduler.running,
        computed_tokens=totals.computed_tokens,
        generated_tokens=totals.generated_tokens,
        steps=times.steps,
        experts_s=times.experts_s,
        hop_s=times.hop_s,
        attention_s=times.whole_s - times.experts_s - times.hop_s,
        kv_pages=_use_of(scheduler.pool),
        states=_use_of(scheduler.states) if scheduler.states.count else None,
        drafts=[
            pb.DraftSource(
                name=source,
                drafted_tokens=drafted,
                accepted_tokens=scheduler.drafting.accepted[source],
                problem=scheduler.drafting.problem(source) or "",
            )
            for source, drafted in scheduler.drafting.drafted.items()
        ],
    )
