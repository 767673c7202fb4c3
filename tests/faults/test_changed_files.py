"""Model files that are touched, overwritten or replaced while they are served."""

import os
import shutil
import time
from pathlib import Path

import httpx
import pytest

from moesplit import InferenceClient, Unavailable
from moesplit.weights.checkpoint import Checkpoint
from moesplit.weights.fingerprints import remember_contents
from tests.support.fleets import NATIVE, PROMPT, connected
from tests.support.generating import complete
from tests.support.marks import long
from tests.support.services import health, patched, wait_until

PROBES = "--metrics-listen", "127.0.0.1:0"


@pytest.fixture
def copy(tiny, tmp_path):
    return Path(shutil.copy(tiny.gguf, tmp_path))


def flip(path, offset):
    """One bit, and it sets the modification time back, as `rsync --inplace` would."""
    times = path.stat()
    with path.open("r+b") as file:
        byte = os.pread(file.fileno(), 1, offset)[0]
        os.pwrite(file.fileno(), bytes([byte ^ 1]), offset)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))


def offset_of(path, name):
    return Checkpoint(path).tensors[name].offset


def tokens_of(client):
    return complete(client, PROMPT, max_tokens=5).tokens


def problem_of(service):
    response = httpx.get(f"{service.probes}/health", trust_env=False)
    return response.text if response.status_code == 503 else None


def test_a_touch_changes_nothing_and_a_write_fails_health_until_it_is_undone(services, copy):
    node = services.expert(copy, *PROBES)
    attention = services.attention(copy, [node], *NATIVE, *PROBES, "--recovery-wait", 0)
    with InferenceClient(attention.address) as client:
        expected = tokens_of(client)

        copy.touch()
        copy.chmod(0o600)
        assert tokens_of(client) == expected
        node.wait_for_log("has been touched")
        assert problem_of(node) is problem_of(attention) is None

        own = offset_of(copy, "blk.1.attn_q.weight")
        flip(copy, own)
        assert "has been overwritten" in wait_until(lambda: problem_of(attention))
        wait_until(lambda: not client.is_serving())
        with pytest.raises(Unavailable, match="overwritten"):
            tokens_of(client)
        assert problem_of(node) is None

        flip(copy, own)
        wait_until(client.is_serving)
        assert tokens_of(client) == expected
        assert client.status().nodes[0].losses == 0


@pytest.mark.full
def test_a_node_finds_a_change_between_its_samples(services, copy):
    sparse = patched(
        "from moesplit.weights import fingerprints", "fingerprints._samples = lambda *_: []"
    )
    node = services.expert(copy, *PROBES, wrapper=sparse)
    with connected(copy, [node]):
        assert problem_of(node) is None

    flip(copy, offset_of(copy, "blk.2.ffn_down_exps.weight") + 100_001)

    assert "has changed since the node opened it" in wait_until(lambda: problem_of(node))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: os.truncate(path, 0),
        lambda path: os.truncate(path, path.stat().st_size + 1),
        lambda path: flip(path, 200),
        lambda path: flip(path, offset_of(path, "token_embd.weight") + 999),
        lambda path: flip(path, offset_of(path, "blk.0.ffn_up_exps.weight")),
    ],
)
def test_each_part_of_the_file_is_watched(spoil, copy):
    checkpoint = Checkpoint(copy)
    [file] = remember_contents(checkpoint, checkpoint.tensors)
    copy.touch()
    assert not file.has_changed()
    time.sleep(0.02)  # a file's times move in ticks

    spoil(copy)

    assert file.has_changed()


@pytest.mark.parametrize("way", ["overwritten", long("renamed over, and a node dies")])
def test_serve_starts_again_on_the_new_weights(way, services, copy, tiny_model):
    serve, address = services.serve(copy, *NATIVE)
    other = tiny_model(seed=1)
    [gateway] = serve.descendants("gateway")

    if way == "overwritten":
        shutil.copy(other.gguf, copy)
    else:
        Path(shutil.copy(other.gguf, f"{copy}.new")).rename(copy)
        serve.descendants("expert")[0].kill()

    serve.wait_for_log(r"(?s)starts again.*attention: listening")
    wait_until(lambda: health(serve.address) == 200)
    with InferenceClient(address) as client:
        [token] = complete(client, PROMPT, max_tokens=1).tokens
    assert token.logprob == pytest.approx(other.logprobs(PROMPT)[-1, token.id], abs=0.02)
    assert serve.descendants("gateway") == [gateway]


@pytest.mark.full
def test_serve_waits_for_a_missing_file_before_it_restarts_a_node(services, copy):
    serve, _ = services.serve(copy, *NATIVE)
    [attention] = serve.descendants("attention")
    away = copy.rename(f"{copy}.away")

    serve.descendants("expert")[0].kill()
    serve.wait_for_log("waiting for the changed model")
    assert "starting it again" not in serve.log
    away.rename(copy)

    serve.wait_for_log("(?s)starting it again.*every expert has a node")
    assert serve.descendants("attention") == [attention]
