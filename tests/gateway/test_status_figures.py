"""The figures behind the status page, from GetStatus and the gateway's route."""

import time

import httpx
import numpy as np
import pytest

from attention_service.fleet import expert_load
from attention_service.fleet.dispatch import Dispatcher
from attention_service.fleet.link import Link, Timings
from attention_service.fleet.routes import Routes
from gateway.rest import status as route
from moesplit import InferenceClient
from moesplit.v1 import inference_pb2 as pb
from moesplit.v1.experts_pb2 import ExchangeResponse
from tests.support.fleets import NATIVE, PROMPT, Work, connected, settled
from tests.support.generating import complete
from tests.support.models.families import EXPERTS, LAYERS
from tests.support.services import wait_until


class SlowCall:
    """Says that it computed for so long, and takes `delay_s` to hand over its reply."""

    def __init__(self, compute_ns, delay_s):
        self._reply = ExchangeResponse(compute_ns=compute_ns, sums=bytes(128)).SerializeToString()
        self._delay_s = delay_s

    def send(self, message):
        pass

    def receive(self):
        time.sleep(self._delay_s)
        return self._reply


def test_parallel_nodes_count_once_and_a_shared_expert_is_no_hop():
    states = np.zeros((1, 32), np.float32)
    links = [Link(SlowCall(ms * 10**6, 0.01), False, Timings()) for ms in (1, 3, 2)]
    dispatcher = Dispatcher(Routes(range(1), None, strips=links), lambda: None)

    started_ns = time.monotonic_ns()
    pending = dispatcher.send(0, states, np.zeros((1, 1), np.int32), np.ones((1, 1), np.float32))
    time.sleep(0.05)  # the shared expert
    pending.receive(states)
    elapsed_ns = time.monotonic_ns() - started_ns

    experts_ns, hop_ns = dispatcher.spent_ns()
    assert experts_ns == 3e6
    assert 30e6 <= experts_ns + hop_ns <= elapsed_ns - 50e6


@pytest.mark.parametrize("split", ["experts", "width"])
def test_each_routed_token_counts_once_even_after_its_node_is_lost(
    split, services, tiny, rng, monkeypatch
):
    monkeypatch.setattr(expert_load, "_FRESH_S", 0)
    monkeypatch.setattr(expert_load, "_TIMEOUT_S", 10)
    nodes = services.experts(tiny.gguf, [], [] if split == "width" else ["--layers", "1-2"])
    with connected(tiny.gguf, nodes, split=split) as fleet:
        ids, counter = Work(fleet, rng)._inputs[1], expert_load.ExpertLoadCounter(fleet)
        expected = np.tile(np.bincount(ids.ravel(), minlength=EXPERTS), LAYERS).tolist()

        assert np.frombuffer(counter.load().tokens, "<u8").tolist() == expected
        nodes[1].process.kill()
        nodes[1].process.wait()
        assert np.frombuffer(counter.load().tokens, "<u8").tolist() == expected


def test_the_route_gives_true_figures_to_those_with_the_key(services, tiny_model):
    model = tiny_model("qwen35moe").gguf
    [node] = services.experts(model, ["--name", "alder"])
    attention, absent = services.attention(model, [node], *NATIVE), f"{services.socket()}-absent"
    url = services.gateway(f"{attention.address},{absent}", "--api-key", "sesame").address
    with InferenceClient(attention.address) as client:
        assert not settled(client, 1).HasField("expert_load")
        began = time.monotonic()
        complete(client, PROMPT, max_tokens=10)
        wait_until(lambda: client.status().activity.computed_tokens == len(PROMPT) + 9)
        elapsed_s = time.monotonic() - began

    with httpx.Client(base_url=url, trust_env=False) as http:
        assert http.get("/status").status_code == 401
        up, down = http.get("/status", headers={"x-api-key": "sesame"}).json()["attention_services"]

    assert down["status"] is None and absent in down["error"]
    status, activity = up["status"], up["status"]["activity"]
    assert status["ready"] and status["nodes"][0]["name"] == "alder"
    assert activity["generated_tokens"] == 10 <= activity["steps"]
    parts = [activity[f"{part}_s"] for part in ("attention", "hop", "experts")]
    assert min(parts) > 0 and sum(parts) < elapsed_s
    assert activity["kv_pages"]["used"] == 0 < activity["kv_pages"]["cached"]
    assert activity["states"]["used"] == 0 < activity["states"]["capacity"]
    # In the last layer, only the tokens that need logits reach the experts.
    first, *_, last = map(sum, status["expert_load"]["tokens"])
    assert first * 10 == last * (len(PROMPT) + 9) > 0


def test_only_the_pages_own_files_are_open(services):
    url = services.gateway(services.socket(), "--api-key", "sesame").address

    with httpx.Client(base_url=url, trust_env=False) as http:
        assert "default-src 'none'" in http.get("/").headers["content-security-policy"]
        # As through a proxy that rewrites Host.
        module = http.get("/static/main.js", headers={"origin": "https://proxy.test"})
        assert module.headers["content-type"].startswith("text/javascript")
        assert http.get("/static/absent.js").status_code == 401
        assert http.get("/", headers={"host": "other.test"}).status_code == 403
        assert "security" in http.get("/openapi.json").json()["paths"]["/status"]["get"]


@pytest.mark.parametrize("name", ["NodeStatus", "Activity", "CacheUse", "ExpertLoad"])
def test_the_routes_types_have_the_protos_fields(name):
    fields = getattr(pb, name).DESCRIPTOR.fields_by_name
    assert getattr(route, name).__annotations__.keys() == set(fields)
