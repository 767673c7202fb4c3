"""The engine's loop, in the test's own process."""

import threading
from types import SimpleNamespace

from moesplit.errors import Unavailable
from tests.support.engines import local_engine
from tests.support.generating import request_for
from tests.support.models.backends import LocalExperts
from tests.support.services import wait_until


def outcome_of(generation):
    """Its last response, or its error."""
    while not (result := generation.outbox.get()[-1]).is_last:
        pass
    return result.outcome


def test_each_accepted_guess_is_a_token_that_needed_no_step(tiny):
    request = request_for([5] * 20, max_tokens=60)
    request.sampling.logit_bias[5] = 100
    with local_engine(tiny.gguf, draft_tokens=7) as (engine, submit):
        assert outcome_of(submit(request)).usage.completion_tokens == 60

    assert engine.scheduler.drafting.accepted.total() > 30
    assert engine.scheduler.drafting.accepted.total() == 60 - engine.totals.times.steps


def test_a_draining_engine_finishes_its_requests_and_refuses_new_ones(tiny):
    experts, gate = LocalExperts(tiny.gguf), threading.Event()
    gated = SimpleNamespace(send=lambda *work: gate.wait(60) and experts.send(*work))
    with local_engine(tiny.gguf, gated) as (engine, submit):
        early = submit(request_for([5, 6], max_tokens=4))
        wait_until(lambda: engine.scheduler.running)
        engine.drain(600)
        late = submit(request_for([7, 8], max_tokens=4))
        gate.set()

        assert outcome_of(early).usage.completion_tokens == 4
        assert isinstance(outcome_of(late), Unavailable)
