"""Services that cannot answer, and `serve` with children that are frozen."""

import signal
import subprocess
from pathlib import Path

import httpx
import numpy as np
import pytest

from benchmarks.support.rewrite import rewrite
from moesplit import InferenceClient, MoesplitError
from moesplit.weights.checkpoint import Checkpoint
from tests.support.fleets import NATIVE, PROMPT
from tests.support.generating import complete
from tests.support.marks import long
from tests.support.services import COMMAND, environment, health, patched, wait_until


def before_steps(statement):
    return patched(
        "import os, time",
        "from attention_service.api import health",
        "from attention_service.runner.graph_runner import GraphRunner",
        "health.STUCK_S, health._RETEST_S, step = 0.5, 0.1, GraphRunner.step",
        "def hindered(*arguments):",
        f"    {statement}",
        "    return step(*arguments)",
        "GraphRunner.step = hindered",
    )


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("if os.path.exists({}): raise MemoryError", "even a request for one token fails"),
        ("while os.path.exists({}): time.sleep(0.01)", "a step has made no progress"),
    ],
)
def test_steps_that_fail_or_hang_fail_health_until_they_work(
    statement, cause, services, tiny, tmp_path
):
    broken = tmp_path / "broken"
    wrapper = before_steps(statement.format(repr(str(broken))))
    attention = services.attention(
        tiny.gguf, [services.expert(tiny.gguf)], *NATIVE, wrapper=wrapper
    )
    broken.touch()

    with InferenceClient(attention.address) as client:
        with pytest.raises(MoesplitError):
            complete(client, PROMPT, timeout_s=0.5)
        wait_until(lambda: not client.is_serving())
        assert cause in client.status().problem

        broken.unlink()
        wait_until(client.is_serving)
        assert len(complete(client, PROMPT, max_tokens=2).ids) == 2


def test_a_step_that_is_only_too_large_leaves_health_alone(services, tiny):
    wrapper = before_steps("if len(arguments[1].token_ids) > 9: raise MemoryError")
    attention = services.attention(
        tiny.gguf, [services.expert(tiny.gguf)], *NATIVE, wrapper=wrapper
    )

    with InferenceClient(attention.address) as client:
        with pytest.raises(MoesplitError, match="out of memory"):
            complete(client, PROMPT)
        wait_until(lambda: client.status().activity.generated_tokens)

        assert client.is_serving()
    assert "no longer serving" not in attention.log


@pytest.mark.full
def test_a_model_that_gives_no_numbers_fails_health(services, tiny, tmp_path):
    norm = np.full(Checkpoint(tiny.gguf).size("embedding_length"), np.nan, np.float32)
    path = rewrite(tiny.gguf, tmp_path / "m.gguf", tensors={"output_norm.weight": ("F32", norm)})
    serve, address = services.serve(path, *NATIVE)

    with InferenceClient(address) as client, pytest.raises(MoesplitError, match="not a number"):
        complete(client, PROMPT)

    wait_until(lambda: health(serve.address) == 503)
    assert "may be damaged" in httpx.get(f"{serve.address}/health", trust_env=False).text


def test_a_service_whose_fleet_thread_dies_ends(services, tiny):
    wrapper = patched(
        "import logging",
        "from attention_service.fleet.fleet import Fleet",
        "logging.Logger.exception = logging.Logger.error",
        "Fleet._log_problems = None",
    )
    flags = "--listen", services.socket(), "--experts", "unix:absent", *NATIVE

    attention = services.start("attention", tiny.gguf, *flags, wrapper=wrapper)

    assert attention.process.wait(60) == 1
    assert "the fleet thread has failed" in attention.log


@pytest.mark.full
@pytest.mark.parametrize("frozen", ["attention", long("expert"), long("gateway")])
def test_serve_outlives_sighup_restarts_a_frozen_child_and_ends_despite_one(frozen, services, tiny):
    impatient = patched(
        "from moesplit.cli import child, supervisor",
        "child._ASK_S, child._PATIENCE_S, supervisor._STOP_TIMEOUT_S = 0.1, 2, 0.5",
    )
    serve, _ = services.serve(tiny.gguf, *NATIVE, "--drain-wait", 0.2, wrapper=impatient)
    children = [serve.descendants(name)[0] for name in ("attention", "expert", "gateway")]
    for process in (serve.process, *children):
        process.send_signal(signal.SIGHUP)
    [first] = serve.descendants(frozen)

    first.suspend()

    serve.wait_for_log(f"the {frozen} service has been frozen")
    wait_until(lambda: serve.log.count(f"{frozen}: listening") == 2)
    wait_until(lambda: health(serve.address) == 200)
    assert [child for child in children if not child.is_running()] == [first]

    [second] = serve.descendants(frozen)
    second.suspend()
    serve.process.terminate()
    assert serve.process.wait(30) == 0
    assert not second.is_running()


@pytest.mark.full
def test_serve_works_with_its_output_on_a_full_disk(services, tiny):
    wrapper = ["sh", "-c", 'exec "$@" >/dev/full', "sh"]
    flags = "--port", 0, "--grpc-port", 0, *NATIVE

    serve = services.start("serve", tiny.gguf, *flags, wrapper=wrapper)

    assert health(serve.wait_for_log(r"ready at (\S+), but cannot print")[1]) == 200
    serve.process.terminate()
    assert serve.process.wait(30) == 0


def test_a_tool_whose_output_is_lost_says_so(tiny):
    with Path("/dev/full").open("w") as full:
        done = subprocess.run(
            [*COMMAND, "plan", tiny.gguf], stdout=full, stderr=subprocess.PIPE, env=environment()
        )

    assert done.returncode == 1
    assert done.stderr.decode().endswith("No space left on device\n")
    assert b"Traceback" not in done.stderr
