"""`moesplit attention`."""

import logging
from contextlib import ExitStack

from attention_service import server
from attention_service.backends import start_backend
from attention_service.batch import Limits
from attention_service.engine import MAX_REQUESTS, Engine
from attention_service.fleet import Fleet
from attention_service.models import check_model, load_model
from attention_service.runner import GraphRunner
from attention_service.scheduler import Scheduler
from attention_service.tokenizer import Tokenizer
from moesplit import rpc
from moesplit._kernels import PAGE_TOKENS
from moesplit.address import Address
from moesplit.checkpoint import Checkpoint
from moesplit.errors import MoesplitError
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


def run(
    model: str,
    listen: Address,
    experts: list[Address],
    threads: int | None,
    device: str,
    backend: str,
    context: int | None,
    kv_tokens: int | None,
) -> None:
    # Room for health checks beside a full queue of Generate calls.
    main = rpc.Server(listen, server.SERVICE, MAX_REQUESTS + 64, server.MAX_REQUEST_BYTES)
    checkpoint = Checkpoint.open_supported(resolve_model(model, holds_experts=False))
    survey = check_model(checkpoint)
    context, kv_tokens = _sizes(checkpoint, context, kv_tokens)
    tokenizer = Tokenizer(checkpoint)
    info = server.model_info(checkpoint, tokenizer, context)
    limits = Limits(pages=-(-kv_tokens // PAGE_TOKENS))

    with ExitStack() as cleanup:
        fleet = Fleet(checkpoint, experts, main.set_healthy)
        cleanup.callback(fleet.close)
        compute = start_backend(
            backend, device, threads, limits, checkpoint.size("embedding_length")
        )
        try:
            runner = GraphRunner(load_model(checkpoint, compute.ops), compute, fleet)
        except ValueError as error:  # a size that the kernels refuse
            raise checkpoint.error(f"cannot be run: {error}") from None
        except (MemoryError, RuntimeError) as error:  # torch reports memory as the second
            if isinstance(error, RuntimeError) and "memory" not in str(error):
                raise
            raise MoesplitError(
                f"{compute} has no room for {survey.weight_bytes / 1e9:.1f} GB of weights and a KV "
                f"cache of {kv_tokens} tokens, each of {survey.cache_values} values; "
                "lower --kv-tokens"
            ) from None
        cleanup.callback(runner.close)
        del checkpoint  # with its list of merges

        engine = Engine(runner, Scheduler(limits))
        service = server.InferenceService(engine, fleet, tokenizer, info)
        add_InferenceServicer_to_server(service, main.grpc)
        cleanup.enter_context(main.running())
        log.info(
            "listening on %s: %r on %s, with a context of %d tokens and a KV cache of %d",
            main.address,
            info.name,
            compute,
            context,
            kv_tokens,
        )
        fleet.connect()
        compute.adopt_thread()
        engine.run()
