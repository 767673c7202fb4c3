"""An engine in the test's own process."""

import threading
from contextlib import contextmanager

from attention_service.batch import Limits
from attention_service.engine.engine import Engine
from attention_service.engine.generation import Generation, GenerationSettings
from attention_service.engine.outbox import Outbox
from attention_service.models import check_model
from attention_service.sampling.constraints import Grammars
from attention_service.sampling.settings import Sampling
from attention_service.scheduling.costs import Costs
from attention_service.scheduling.pages import PagePool
from attention_service.scheduling.scheduler import Scheduler
from attention_service.text.tokenizer import Tokenizer
from moesplit.weights.checkpoint import Checkpoint
from tests.support.models.backends import LocalExperts, make_runner
from tests.support.models.blocks import ISAS


@contextmanager
def local_engine(path, fleet=None, draft_tokens=0):
    """Yields it, and a function that submits a request."""
    checkpoint = Checkpoint(path)
    limits = Limits(64, states=24 if check_model(checkpoint).state_bytes else 0)
    tokenizer = Tokenizer(checkpoint)
    runner = make_runner(path, fleet or LocalExperts(path), ISAS[0], limits, threads=1)
    scheduler = Scheduler(
        limits, PagePool(64, runner._backend.memory().pages.copy), Costs(0.25, 0.5), 0.3
    )
    engine = Engine(runner, scheduler, lambda: None, 0, lambda: (0, 0))
    settings = GenerationSettings(tokenizer, 1024, Sampling(), Grammars(tokenizer), draft_tokens)

    def submit(request):
        generation = Generation(request, settings, Outbox())
        generation.prepare()
        engine.reserve(generation)
        engine.submit([generation])
        return generation

    (thread := threading.Thread(target=engine.run)).start()
    try:
        yield engine, submit
    finally:
        engine.drain(0)
        thread.join()


def outcome_of(generation):
    """Its tokens, or its error."""
    tokens = []
    while True:
        for result in generation.outbox.get():
            if isinstance(result.outcome, Exception):
                return result.outcome
            tokens += result.outcome.tokens
            if result.is_last:
                return tokens
