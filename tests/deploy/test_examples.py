"""Runs each example as its README says, against a guarded server."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from moesplit import InferenceClient, Security
from moesplit.weights.checkpoint import Checkpoint
from moesplit.weights.expert_layers import ExpertLayer
from tests.support.generating import complete
from tests.support.models.blocks import oracle_experts
from tests.support.models.families import HIDDEN
from tests.support.programs import program
from tests.support.services import Services, environment

EXAMPLES = Path(__file__).parents[2] / "examples"
SECRETS = {"MOESPLIT_TOKEN": "a long shared secret", "MOESPLIT_API_KEY": "key"}
PROMPT = "The capital of France is"


@pytest.fixture(scope="module")
def guarded(tiny):
    with Services() as services:
        node = services.expert(tiny.gguf, "--threads", 1, **SECRETS)
        flags = "--threads", 1, "--device", "cpu", "--experts", node.address
        server, grpc = services.serve(tiny.gguf, *flags, **SECRETS)
        with InferenceClient(grpc, security=Security(token=SECRETS["MOESPLIT_TOKEN"])) as client:
            yield SimpleNamespace(url=server.address, grpc=grpc, node=node.address, client=client)


def run(name, address, *interpreter, **variables):
    command = [*(interpreter or [sys.executable]), EXAMPLES / name, address]
    return subprocess.check_output(command, env=environment(**SECRETS, **variables)).decode()


def test_the_openai_client(guarded):
    printed = run("openai_client.py", f"{guarded.url}/v1")

    chat, answer = re.fullmatch(r'(?s)(.*)\n(\{\s*"color".*)', printed).groups()
    assert chat
    assert json.loads(answer)["color"] in ("red", "green", "blue")


def test_the_grpc_client_needs_only_the_protos(guarded):
    without_moesplit = (
        "import runpy, sys; sys.modules['moesplit'] = None; del sys.argv[0]; "
        "runpy.run_path(sys.argv[0])"
    )

    printed = run("grpc_client.py", guarded.grpc, sys.executable, "-c", without_moesplit)

    expected = complete(guarded.client, PROMPT, max_tokens=16, temperature=0, ignore_eos=False)
    assert printed.startswith(f"{expected.text}\n{len(expected.ids)} tokens, FINISH_REASON_")


def test_the_grpcurl_lines(guarded):
    search = os.pathsep.join([str(Path(program("grpcurl")).parent), os.environ["PATH"]])

    printed = run("grpcurl.sh", guarded.grpc, "sh", PATH=search)

    expected = complete(guarded.client, PROMPT, max_tokens=4, temperature=0)
    assert "moesplit.v1.Inference.GenerateMany" in printed
    assert '"status": "SERVING"' in printed
    assert list(map(int, re.findall(r'"id": (\d+)', printed))) == expected.ids


def test_the_direct_exchange(guarded, tiny):
    printed = run("exchange.py", guarded.node)

    matrices = [t.floats() for t in ExpertLayer.find(Checkpoint(tiny.gguf), 0).matrices]
    hidden = np.random.default_rng(0).standard_normal((2, HIDDEN), np.float32)
    ids, weights = np.array([[0, 1], [1, 0]]), np.float32([[0.75, 0.25], [1, 0]])
    expected = np.linalg.norm(oracle_experts(hidden, ids, weights, matrices), axis=1)
    assert list(map(float, re.findall(r"length (\S+)", printed))) == pytest.approx(
        expected, abs=1e-3
    )
