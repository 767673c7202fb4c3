"""Grammars that are slow, too complex, or lose their processes."""

import json
import threading
from contextlib import suppress

import psutil
import pytest

from attention_service.sampling.constraints import Grammars
from attention_service.text.tokenizer import Tokenizer
from moesplit import Unavailable, UnenforceableConstraint
from moesplit.v1 import inference_pb2 as pb
from moesplit.weights.checkpoint import Checkpoint
from tests.support.engines import local_engine, outcome_of
from tests.support.generating import request_for
from tests.support.marks import long
from tests.support.services import wait_until

LETTERS = pb.Constraint(regex="[a-z ]{3000}")


def workers():
    """Of this process, the oldest first: the root, a grammar's, and a sequence's."""
    found = []
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if "grammar_worker.py" in " ".join(child.cmdline()):
                found.append(child)
    return sorted(found, key=lambda child: len(child.parents()))


@pytest.fixture(autouse=True)
def _no_earlier_workers():
    for worker in workers():
        with suppress(psutil.NoSuchProcess):
            worker.kill()


def with_frozen_worker(engine, submit):
    generation = submit(request_for([5], constraint=LETTERS, max_tokens=900))
    wait_until(lambda: engine.totals.generated_tokens)
    worker = workers()[-1]
    worker.suspend()
    return generation, worker


@pytest.mark.parametrize(("family", "drafts"), [("granitemoe", 0), long("qwen35moe", 15)])
def test_a_slow_grammar_holds_up_only_its_request_and_changes_no_token(family, drafts, tiny_model):
    with local_engine(tiny_model(family).gguf, draft_tokens=drafts) as (engine, submit):
        slow, worker = with_frozen_worker(engine, submit)

        assert len(outcome_of(submit(request_for([6], max_tokens=50)))) == 50

        assert engine.requests == 1
        assert engine.totals.computed_tokens < engine.totals.generated_tokens * (1 + drafts) + 40
        worker.resume()
        assert outcome_of(slow) == outcome_of(submit(slow.request))


def test_a_sequence_whose_worker_is_killed_may_try_again(tiny):
    with local_engine(tiny.gguf) as (engine, submit):
        doomed, worker = with_frozen_worker(engine, submit)

        worker.kill()

        assert isinstance(outcome_of(doomed), Unavailable)
        assert len(outcome_of(submit(request_for([5], constraint=LETTERS, max_tokens=3)))) == 3


@pytest.mark.parametrize("fault", ["kill", "suspend"])
def test_a_failure_of_the_workers_is_not_held_against_the_grammar(fault, tiny):
    grammars = Grammars(Tokenizer(Checkpoint(tiny.gguf)))
    grammars.compiled(pb.Constraint(regex="a"))
    root = workers()[0]
    root.suspend()
    if fault == "kill":
        threading.Timer(0.1, root.kill).start()

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Unavailable, match="try again"):
        patch.setattr("attention_service.sampling.constraints.PATIENCE_S", 0.5)
        grammars.compiled(LETTERS)

    assert grammars.compiled(LETTERS).first
    with suppress(psutil.NoSuchProcess):
        root.kill()


def test_a_schema_that_is_too_complex_is_refused_in_its_own_terms(tiny):
    schema = {"type": "object", "properties": {f"p{i}": {"type": "integer"} for i in range(3000)}}
    request = request_for([5], constraint=pb.Constraint(json_schema=json.dumps(schema)))

    with local_engine(tiny.gguf) as (_, submit), pytest.raises(UnenforceableConstraint) as caught:
        raise outcome_of(submit(request))

    assert "fewer optional properties" in str(caught.value)
    assert "recursi" not in str(caught.value)
