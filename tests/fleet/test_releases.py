"""Services of an earlier release, built from git's history, beside today's."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

from moesplit import InferenceClient
from tests.support.fleets import NATIVE, PROMPT, settled
from tests.support.generating import complete
from tests.support.services import run

pytestmark = [pytest.mark.full, pytest.mark.timeout(1200)]

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module", params=["27cbbcc", "e8fd8d9"])
def as_release(request, tmp_path_factory):
    """A wrapper for a service's command, which runs it from that release."""
    archive = subprocess.run(["git", "archive", request.param], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this clone lacks the commit {request.param}")
    source, installed = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("installed")
    subprocess.run(["tar", "-x"], cwd=source, input=archive.stdout, check=True)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
    subprocess.check_call([*pip, "--target", installed, source])
    # Without `site`, today's editable install is not found first.
    path = f"PYTHONPATH={installed}:{sysconfig.get_path('purelib')}"
    return ["sh", "-c", f'python=$1; shift; {path} exec "$python" -S -P "$@"', "sh"]


@pytest.mark.parametrize("old_attention", [False, True])
def test_a_mixed_fleet_gives_the_same_bits(old_attention, as_release, server, services, tiny):
    nodes = [services.expert(tiny.gguf, wrapper=as_release), services.expert(tiny.gguf)]
    wrapper = as_release if old_attention else ()
    attention = services.attention(tiny.gguf, nodes, *NATIVE, wrapper=wrapper)

    with InferenceClient(attention.address) as client:
        settled(client, 2)
        tokens = complete(client, PROMPT, max_tokens=60).tokens
        assert all(node.exchanges and not node.losses for node in client.status().nodes)

    assert tokens == complete(server.client, PROMPT, max_tokens=60).tokens
    for service, is_old in (nodes[0], True), (nodes[1], False), (attention, old_attention):
        assert ("/installed" in Path(f"/proc/{service.process.pid}/maps").read_text()) == is_old
    assert "slower round trip" not in attention.log


@pytest.mark.parametrize("old_attention", [False, True])
def test_a_prediction_block_that_one_side_ignores_is_left_out(
    old_attention, as_release, with_block, services
):
    path = with_block("glm-4.5")
    node = services.expert(path, wrapper=() if old_attention else as_release)
    attention = services.attention(path, [node], *NATIVE, wrapper=as_release * old_attention)

    with InferenceClient(attention.address) as client:
        assert len(complete(client, PROMPT, max_tokens=20).ids) == 20

    if not old_attention:
        attention.wait_for_log("the model gives no drafts")


def test_an_old_node_is_refused_for_an_activation_that_it_lacks(as_release, services, tiny_model):
    """It is shown a file of a family that it knows, with the same experts."""
    node = services.expert(tiny_model("deepseek-v3").gguf, wrapper=as_release)

    done = run(
        "attention", tiny_model("glm5-next").gguf, "--listen", ":0", "--experts", node.address
    )

    assert "cannot compute this model's activation, LIMITED_SWIGLU" in done.stderr


def test_an_old_node_takes_the_misses_of_a_cache(as_release, services, tiny):
    node = services.expert(tiny.gguf, wrapper=as_release)
    flags = "--backend", "torch", "--device", "cpu", "--device-experts", "500K"
    attention = services.attention(tiny.gguf, [node], *flags)

    with InferenceClient(attention.address) as client:
        answer = complete(client, PROMPT, max_tokens=20)
        experts = client.status().device_experts

    expected = tiny.logprobs([*PROMPT, *answer.ids])[len(PROMPT) - 1 + np.arange(20), answer.ids]
    assert np.median(np.abs(answer.logprobs - expected)) < 5e-3
    assert min(experts.hits, experts.misses) > 0
    attention.wait_for_log(r"shares no memory \(it offers none\)")
