"""`moesplit attention`."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

from prometheus_client.core import Metric

from attention_service import server
from attention_service.backends import start_backend
from attention_service.backends.base import Backend
from attention_service.batch import Limits
from attention_service.engine import MAX_REQUESTS, Engine
from attention_service.fleet.fleet import Fleet, Spread
from attention_service.fleet.report import fleet_metrics
from attention_service.models import check_model, load_model
from attention_service.runner import GraphRunner
from attention_service.scheduler import Scheduler
from attention_service.survey import Survey
from attention_service.tokenizer import Tokenizer
from moesplit import process
from moesplit._kernels import PAGE_TOKENS
from moesplit.address import Address
from moesplit.checkpoint import Checkpoint
from moesplit.errors import MoesplitError
from moesplit.probes import Probes, metric, serving_probes
from moesplit.rpc_server import Server
from moesplit.security import Security
from moesplit.sources import resolve_model
from moesplit.v1.inference_pb2_grpc import add_InferenceServicer_to_server

log = logging.getLogger(__name__)

_DEFAULT_KV_TOKENS = 32768


def _sizes(checkpoint: Checkpoint, context: int | None, kv_tokens: int | None) -> tuple[int, int]:
    trained = checkpoint.size("context_length")
    kv_tokens = kv_tokens or max(context or 0, _DEFAULT_KV_TOKENS)
    context = context or min(trained, kv_tokens)
    if context > trained:
        raise MoesplitError(f"--context {context} is more than the model's own {trained} tokens")
    if context > kv_tokens:
        raise MoesplitError(f"--context {context} does not fit in --kv-tokens {kv_tokens}")
    return context, kv_tokens


def _load(
    checkpoint: Checkpoint, survey: Survey, backend: Backend, fleet: Fleet, kv_tokens: int
) -> GraphRunner:
    try:
        return GraphRunner(load_model(checkpoint, backend.ops), backend, fleet)
    except ValueError as error:  # a size that the kernels refuse
        raise checkpoint.error(f"cannot be run: {error}") from None
    except (MemoryError, RuntimeError) as error:  # torch reports memory as the second
        if isinstance(error, RuntimeError) and "memory" not in str(error):
            raise
        raise MoesplitError(
            f"{backend} has no room for {survey.weight_bytes / 1e9:.1f} GB of weights and a KV "
            f"cache of {kv_tokens} tokens, each of {survey.cache_values} values; lower --kv-tokens"
        ) from None


def _metrics(engine: Engine, fleet: Fleet) -> Iterator[Metric]:
    totals = engine.totals
    yield metric("requests", "Requests running or waiting", engine.requests)
    yield metric(
        "requests_failed_total", "Requests that ended in an error, not cancelled", totals.failures
    )
    yield metric(
        "computed_tokens_total", "Tokens that have been through the model", totals.computed_tokens
    )
    yield metric("generated_tokens_total", "Tokens sampled", totals.generated_tokens)
    yield metric("step_seconds_total", "Time in steps, that of the experts included", totals.step_s)
    yield from fleet_metrics(fleet)


def run(
    model: str,
    listen: Address,
    experts: list[Address | str],
    threads: int | None,
    device: str,
    backend: str,
    context: int | None,
    kv_tokens: int | None,
    replicas: int,
    split: str | None,
    wire: str,
    recovery_wait: float,
    metrics_listen: Address | None,
    drain_wait: float,
    **credentials: str | None,
) -> None:
    security, spread = Security(**credentials), Spread(replicas, split or "experts", wire)
    addresses = [address.claim() for address in (listen, process.supervisor_socket()) if address]
    main = Server(addresses, server.SERVICE, security, MAX_REQUESTS, server.MAX_REQUEST_BYTES)
    checkpoint = Checkpoint.open_supported(resolve_model(model, holds_experts=False))
    survey = check_model(checkpoint)
    context, kv_tokens = _sizes(checkpoint, context, kv_tokens)
    limits = Limits(pages=-(-kv_tokens // PAGE_TOKENS))

    with ExitStack() as cleanup:
        fleet = Fleet(checkpoint, experts, spread, security)
        cleanup.callback(fleet.close)
        fleet.start()  # the nodes load while this service does
        tokenizer = Tokenizer(checkpoint)
        info = server.model_info(checkpoint, tokenizer, context)
        compute = start_backend(
            backend, device, threads, limits, checkpoint.size("embedding_length")
        )
        runner = _load(checkpoint, survey, compute, fleet, kv_tokens)
        cleanup.callback(runner.close)
        del checkpoint  # with its list of merges

        engine = Engine(runner, Scheduler(limits), fleet.outage, recovery_wait)
        service = server.InferenceService(engine, fleet, tokenizer, info)

        def on_change() -> None:
            main.set_healthy(not service.problem())
            if fleet.failure:
                engine.abort(fleet.failure)

        def drain() -> None:
            engine.drain(drain_wait)
            fleet.wake()

        add_InferenceServicer_to_server(service, main.grpc)
        probes = Probes(service.problem, partial(_metrics, engine, fleet))
        cleanup.enter_context(serving_probes(metrics_listen, probes))
        cleanup.enter_context(main.running())
        log.info(
            "listening on %s: %r on %s, with a context of %d tokens and a KV cache of %d",
            addresses[0],
            info.name,
            compute,
            context,
            kv_tokens,
        )
        fleet.on_change = on_change
        fleet.wake()
        process.drain_on_sigterm(drain)
        compute.adopt_thread()
        engine.run()
        time.sleep(0.2)  # for the last responses to leave
