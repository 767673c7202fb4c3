"""The figures behind the status page, from GetStatus and the gateway's route."""

import time

import httpx
import numpy as np
import pytest

from attention_service.fleet import census, dispatch
from attention_service.fleet.routes import Routes
from gateway import status as route
from moesplit import InferenceClient
from moesplit.v1 import inference_pb2 as pb
from tests.support.families import EXPERTS, LAYERS
from tests.support.fleets import NATIVE, PROMPT, Work, connected, settled
from tests.support.generating import complete
from tests.support.services import wait_until


class SlowLink:
    """Computes for so long, on a clock of its own, and answers 7 ns later."""

    compact = False

    def __init__(self, clock, compute_ns):
        self._clock, self.compute_ns = clock, compute_ns

    def send(self, request):
        self._due_ns = self._clock[0] + self.compute_ns + 7

    def receive(self, size):
        self._clock[0] = max(self._clock[0], self._due_ns)
        return memoryview(bytes(size))


@pytest.mark.parametrize(("shared_expert_ns", "hop_ns"), [(0, 7), (5, 2), (1000, 0)])
def test_parallel_nodes_count_once_and_a_shared_expert_is_no_hop(
    shared_expert_ns, hop_ns, monkeypatch
):
    clock, states = [0], np.zeros((1, 32), np.float32)
    monkeypatch.setattr(dispatch, "perf_counter_ns", lambda: clock[0])
    links = [SlowLink(clock, compute_ns) for compute_ns in (100, 300, 200)]
    dispatcher = dispatch.Dispatcher(32, Routes(range(1), None, strips=links), lambda: None)

    dispatcher.send(0, states, np.zeros((1, 1), np.int32), np.ones((1, 1), np.float32))
    clock[0] += shared_expert_ns
    dispatcher.receive(states)

    assert dispatcher.spent_ns() == (300, hop_ns)


@pytest.mark.parametrize("split", ["experts", "width"])
def test_each_routed_token_counts_once_even_after_its_node_is_lost(
    split, services, tiny, rng, monkeypatch
):
    monkeypatch.setattr(census, "_FRESH_S", 0)
    monkeypatch.setattr(census, "_TIMEOUT_S", 10)
    nodes = services.experts(tiny.gguf, [], [] if split == "width" else ["--layers", "1-2"])
    with connected(tiny.gguf, nodes, split=split) as fleet:
        ids, counter = Work(fleet, rng)._inputs[1], census.Census(fleet)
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
