import functools
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import settings

from attention_service.fleet.fleet import Fleet
from moesplit import InferenceClient
from moesplit.net.address import Address
from moesplit.weights.checkpoint import Checkpoint
from tests.support.certificates import Certificates
from tests.support.models.kimi_k3 import make_kimi_k3
from tests.support.models.llama import PEER_PYTHON, Llama, NewerLlama, find_prefix
from tests.support.models.prediction import add_block
from tests.support.models.tiny import make_tiny
from tests.support.services import Services

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def shared():
    """Other people's test data, which is not part of the repository."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("needs the test data in ../shared")
    return folder


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("tls"), "127.0.0.1", "experts.test")


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    if (prefix := find_prefix()) is None:
        pytest.skip("needs llama.cpp with its headers; `make test` installs it with micromamba")
    return Llama(prefix, tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def newer_llama():
    if not any(PEER_PYTHON.parents[1].glob("lib/*/site-packages/llama_cpp")):
        pytest.skip(
            "needs llama-cpp-python in an environment of its own; `make test-full` makes it"
        )
    return NewerLlama()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    @functools.cache
    def make(family="granitemoe", seed=0, kind="F32", **changes):
        return make_tiny(tmp_path_factory.mktemp(family), family, seed, kind, **changes)

    return make


@pytest.fixture(scope="session")
def with_block(tiny_model, tmp_path_factory):
    """Makes a tiny model's file with a prediction block."""

    @functools.cache
    def make(family, kind="F32"):
        return add_block(tiny_model(family), family, tmp_path_factory.mktemp(family), kind)

    return make


@pytest.fixture(scope="session")
def kimi_k3(tiny_model, tmp_path_factory):
    linear = tiny_model("kimi-linear").gguf
    return make_kimi_k3(linear, tmp_path_factory.mktemp("kimi-k3") / "model.gguf")


@pytest.fixture(scope="session")
def tiny(tiny_model):
    return tiny_model()


@pytest.fixture
def services():
    with Services() as services:
        yield services


@pytest.fixture(scope="session")
def lasting_services():
    with Services() as services:
        yield services


@pytest.fixture(scope="session")
def fleet_for(lasting_services):
    """A connected fleet of one real expert node, for a GGUF file."""
    fleets = {}

    def connect(path):
        if path not in fleets:
            node = lasting_services.expert(path, "--threads", 1)
            fleets[path] = Fleet(Checkpoint(path), [Address.parse(node.address)])
            fleets[path].connect()
        return fleets[path]

    yield connect
    for fleet in fleets.values():
        fleet.close()


@pytest.fixture(scope="session")
def server(lasting_services, tiny):
    """`moesplit serve` on the tiny Granite."""
    process, grpc = lasting_services.serve(tiny.gguf, "--threads", 1, "--device", "cpu")
    with closing(InferenceClient(grpc)) as client:
        yield SimpleNamespace(url=process.address, grpc=grpc, client=client, process=process)
