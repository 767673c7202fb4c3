"""Real services, with the torch backend on the CPU in the place of a GPU."""

import re
import time
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest

from attention_service.memory.expert_memory import ExpertSizes
from benchmarks import device_accuracy
from benchmarks.accuracy import GRANITE, PROSE
from benchmarks.expert_cache.__main__ import OURS, SIMPLE, Rates, compare
from benchmarks.expert_cache.routing import record
from benchmarks.models import qwen
from benchmarks.models.random_models import fill_randomly
from moesplit import InferenceClient
from moesplit.hub.resolve import resolve_model
from moesplit.weights.checkpoint import Checkpoint
from tests.support.generating import complete
from tests.support.marks import long
from tests.support.services import patched, run, wait_until

TORCH = "--backend", "torch", "--device", "cpu", "--threads", 1
PROMPT = list(range(5, 75))


def part_of(path, share):
    return int(share * ExpertSizes.of(Checkpoint(path)).total_bytes)


def assert_right(client, tiny, prompt, tokens=8):
    answer = complete(client, prompt, max_tokens=tokens)
    expected = tiny.logprobs(prompt + answer.ids)[len(prompt) - 1 + np.arange(tokens), answer.ids]
    assert np.median(np.abs(answer.logprobs - expected)) < 5e-3  # the KV cache is f16


def await_pinned(client, share):
    wait_until(lambda: client.status().device_experts.pinned == share)


def test_serve_caches_streams_and_shares_and_shows_it(services, tiny):
    flags = "--device-experts", part_of(tiny.gguf, 0.4), "--metrics-listen", "127.0.0.1:0"
    serve, address = services.serve(tiny.gguf, *TORCH, *flags)
    with InferenceClient(address) as client:
        await_pinned(client, 1)

        assert_right(client, tiny, PROMPT, tokens=40)

    [service] = httpx.get(f"{serve.address}/status", trust_env=False).json()["attention_services"]
    shown = service["status"]["device_experts"]
    assert min(shown[name] for name in ("hits", "misses", "fills", "streamed_bytes")) > 0
    text = run("status", "--attention", address).stdout
    assert f"{shown['hits'] / (shown['hits'] + shown['misses']):.1%} of" in text
    assert f"{shown['fills']} fills" in text
    assert "100% are copied from local nodes' pinned memory" in text
    probes = serve.wait_for_log(r"attention: .*metrics are at (\S+)")[1]
    metrics = httpx.get(f"{probes}/metrics", trust_env=False).text
    for name in ("hits", "misses", "fills", "streamed_bytes"):
        assert f"moesplit_device_expert_{name}_total {float(shown[name])}" in metrics


def test_by_default_the_cpu_holds_none_and_the_node_shares_nothing(server):
    [service] = httpx.get(f"{server.url}/status", trust_env=False).json()["attention_services"]

    assert not any(service["status"]["device_experts"].values())
    assert "sharing" not in server.process.log


@pytest.mark.full
@pytest.mark.parametrize("split", ["width", long("experts")])
def test_answers_stay_right_while_nodes_die_and_come_back(services, tiny, split):
    nodes = services.experts(tiny.gguf, ["--name", "a"], ["--name", "b"])
    flags = "--device-experts", part_of(tiny.gguf, 0.3), "--stream-experts", "always"
    attention = services.attention(tiny.gguf, nodes, *TORCH, *flags, "--split", split)

    def mapped_files():
        lines = Path(f"/proc/{attention.process.pid}/maps").read_text().splitlines()
        return {line.split()[4] for line in lines if "moesplit-experts" in line}

    with InferenceClient(attention.address) as client:
        await_pinned(client, 1)
        assert_right(client, tiny, PROMPT)
        before = mapped_files()

        nodes[0].process.kill()
        wait_until(lambda: len(mapped_files()) == 1)
        services.expert(tiny.gguf, "--name", "a", "--threads", 1, listen=nodes[0].address)
        assert_right(client, tiny, PROMPT[::-1])
        wait_until(lambda: len(mapped_files()) == 2)
        await_pinned(client, 1)
        assert_right(client, tiny, PROMPT[1:])

    assert len(before & mapped_files()) == 1


@pytest.mark.full
def test_a_model_that_fits_whole_takes_nothing_of_its_node_and_outlives_it(services, tiny):
    node = services.expert(tiny.gguf)
    attention = services.attention(tiny.gguf, [node], *TORCH, "--device-experts", "1G")

    with InferenceClient(attention.address) as client:
        assert_right(client, tiny, PROMPT)
        [connected] = client.status().nodes
        node.process.kill()
        wait_until(lambda: client.status().nodes[0].problem)

        assert_right(client, tiny, PROMPT[1:])
        assert client.is_serving()

    assert (connected.problem, connected.held_bytes) == ("", 0)
    assert "no step needs a node" in run("status", "--attention", attention.address).stdout
    assert "waiting for expert nodes" not in attention.log


@pytest.mark.full
def test_experts_that_fail_their_check_leave_their_memory_to_the_context(services, tiny_model):
    path = tiny_model(max_position_embeddings=2**31 - 1).gguf
    node = services.expert(path)
    wrapper = patched(
        "from attention_service.runner import fitting",
        "from attention_service.backends.torch_device import TorchDevice, pb",
        "fitting.host_bytes = lambda *_: 1 << 30",
        "TorchDevice.check_experts = lambda *_: [pb.KernelCheck(name='experts', problem='fail')]",
    )

    attention = services.attention(path, [node], *TORCH, "--device-experts", "1G", wrapper=wrapper)

    first, second = map(int, re.findall(r"the context is (\d+) tokens", attention.log))
    with InferenceClient(attention.address) as client:
        assert client.model_info().context_tokens == second > first
        assert len(complete(client, PROMPT, max_tokens=2).ids) == 2
        assert client.status().nodes[0].held_bytes


@pytest.mark.full
def test_the_native_backend_says_that_the_flag_does_nothing(services, tiny):
    serve, _ = services.serve(tiny.gguf, "--device", "cpu", "--device-experts", "1G")

    assert "--device-experts and --stream-experts do nothing" in serve.log


@pytest.mark.full
def test_the_two_services_hold_the_experts_once(services, tmp_path):
    """Beyond what they take with the nodes alone, there is only the device's own memory."""
    model = qwen.qwen3(layers=2, vocabulary=1024)
    path = tmp_path / "model.gguf"
    fill_randomly(qwen.start_file(path, model), qwen.tensor_plan(model), quickly=True)
    ids = np.random.default_rng(0).integers(1000, size=256).tolist()

    def host_bytes(*flags):
        node = services.expert(path)
        # So that freed temporaries, which on a GPU would be the device's, do not stay in the heap.
        variables = {"MALLOC_MMAP_THRESHOLD_": 1 << 16}
        steps = "--chunk-tokens", 512  # larger ones have larger buffers for their activations
        attention = services.attention(path, [node], *TORCH, *steps, *flags, **variables)
        with InferenceClient(attention.address) as client:
            await_pinned(client, bool(flags))
            complete(client, ids, max_tokens=4)
            time.sleep(0.5)
            status = client.status().device_experts
        processes = [psutil.Process(each.process.pid) for each in (node, attention)]
        held = sum(each.memory_full_info().pss for each in processes)
        for each in processes:
            each.kill()
        touched = min(status.buffer_bytes, status.streamed_bytes)
        return held - status.cache_bytes - touched, status

    alone, _ = host_bytes()
    both, status = host_bytes("--device-experts", "100M", "--stream-experts", "always")

    print(f"{both - alone:,} more bytes, beside {part_of(path, 1):,} of experts")
    assert status.streamed_bytes > part_of(path, 0.35)
    assert both - alone < part_of(path, 0.05)


@pytest.mark.full
@pytest.mark.real_model
@pytest.mark.timeout(900)
def test_granite_is_as_close_to_fp32_as_with_the_nodes_alone(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")  # which would take hours
    alone, *others = device_accuracy.measure(resolve_model(GRANITE), PROSE)

    for each in others:
        assert each.kl <= alone.kl, each
        assert (each.status.hits > 0) == (each.share > 0)
        assert (each.status.streamed_bytes > 0) == (each.streaming != "never" and each.share < 1)


@pytest.mark.full
@pytest.mark.real_model
@pytest.mark.timeout(900)
def test_on_granites_routing_the_policy_beats_the_simple_ones():
    path = resolve_model(GRANITE)

    cases = list(compare(record(path), ExpertSizes.of(Checkpoint(path)), Rates()))

    assert len(cases) == 12
    for _, _, outcomes in cases:
        assert all(outcomes[OURS].seconds <= outcomes[name].seconds for name in SIMPLE)
        assert outcomes["best possible"].hit_rate == max(
            each.hit_rate for each in outcomes.values()
        )
