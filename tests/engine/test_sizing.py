import re
from dataclasses import replace

import psutil
import pytest

from attention_service.memory.division import Divider
from attention_service.memory.expert_memory import ExpertSizes
from attention_service.memory.footprint import ModelFootprint
from attention_service.memory.sizing import (
    DeviceMemory,
    choose_limits,
    host_bytes,
)
from attention_service.models import check_model
from attention_service.scheduling.costs import Costs
from benchmarks.models import newest
from benchmarks.models.deepseek import write_whole_q4_k_m
from benchmarks.models.random_models import leave_sparse
from moesplit import InferenceClient, MoesplitError
from moesplit.config.groups import CacheConfig
from moesplit.weights.checkpoint import Checkpoint
from tests.support.generating import complete
from tests.support.marks import long
from tests.support.services import patched, run

GIB = 1 << 30
# 64 KiB a token in f16.
FOOTPRINT = ModelFootprint(cache_values=32768, cache_blocks=1024, widest=4096, hidden=2048)


def limits(gib, trained=131072, shared=True, **flags):
    memory = DeviceMemory(int(gib * GIB), 2 * GIB, FOOTPRINT, shared)
    return choose_limits(memory, CacheConfig(**flags), Costs(1 / 32, 0.5), trained)


def test_the_context_is_the_models_own_if_it_fits_and_else_what_fits():
    ample, tight, quantized = limits(100), limits(6), limits(6, kv_type="q8")

    assert ample.context == 131072
    assert 45 * GIB < ample.pages * 32 * 65536 < 49 * GIB
    assert 2.5 * GIB < tight.context * 65536 == tight.pages * 32 * 65536 < 4 * GIB
    assert quantized.context == pytest.approx(tight.context * 64 / 34, abs=64)
    assert limits(100, shared=False).pages == pytest.approx(2 * ample.pages, rel=0.01)
    assert limits(100, trained=1024).pages * 32 == 64 * 1024


def test_recurrent_states_take_their_budget_from_the_kv_cache():
    def sized(gib, budget=None):
        memory = DeviceMemory(
            gib * GIB, 2 * GIB, replace(FOOTPRINT, state_bytes=GIB // 16), False, budget
        )
        return choose_limits(memory, CacheConfig(), Costs(1 / 32, 0.5), 131072)

    usual, small = sized(20), sized(20, GIB)

    assert 64 <= usual.states <= 72
    assert (small.states, sized(500).states, limits(20).states) == (16, 256, 0)
    assert (small.pages - usual.pages) * 32 * 65536 == (usual.states - 16) * GIB // 16
    with pytest.raises(MoesplitError, match=r"--state-memory 128\.0 MiB is less than the 192\.0"):
        sized(20, GIB // 8)


def test_plan_shows_the_states_of_a_recurrent_model(tiny_model):
    # Three layers, each with six heads of 32 by 32 and three rows of 320 inputs, in f32.
    budget = 10 * 3 * 4 * (6 * 32 * 32 + 3 * 320)

    printed = run("plan", tiny_model("qwen35moe").gguf, "--state-memory", budget).stdout

    assert "for 10 recurrent ones, so the most requests at once are 3" in printed


def test_chunks_shrink_where_their_activations_would_crowd_out_the_cache():
    assert (limits(100).step_tokens, limits(3).step_tokens) == (4096, 2048)


@pytest.mark.parametrize(
    ("gib", "flags", "message"),
    [
        (6, {"context": 80_000}, "not 80000; try a lower --context or --kv-type q8"),
        (2, {}, "KV cache of 0 tokens.*--kv-tokens"),
        (100, {"context": 200_000}, "more than the model's own 131072"),
        (100, {"context": 900, "kv_tokens": 800}, "does not fit in --kv-tokens 800"),
    ],
)
def test_what_does_not_fit_is_refused_with_the_flag_to_change(gib, flags, message):
    with pytest.raises(MoesplitError, match=message):
        limits(gib, **flags)


def test_a_context_that_memory_cuts_short_is_logged_and_the_cache_is_not_touched(
    services, tiny_model
):
    path = tiny_model(max_position_embeddings=2**31 - 1).gguf
    service = services.attention(path, [services.expert(path)], "--device", "cpu")

    with InferenceClient(service.address) as client:
        complete(client, [5], max_tokens=3)
        info = client.model_info()

    assert f"the context is {info.context_tokens} tokens, not the model's own" in service.log
    assert info.kv_tokens == info.context_tokens > 100_000
    assert psutil.Process(service.process.pid).memory_info().rss < 300 << 20


def test_local_experts_are_left_their_memory_before_they_have_loaded(monkeypatch):
    monkeypatch.setattr("moesplit.host.system.memory_limit", lambda: 100 * GIB)
    monkeypatch.setattr("moesplit.host.system.memory_available", lambda: 80 * GIB)

    assert [host_bytes(GIB, experts * GIB) / GIB for experts in (0, 60, 500)] == [80, 30, 13.5]


def test_plan_fits_deepseek_v3_in_24_gb_and_shows_the_ways_to_more(tmp_path):
    path = write_whole_q4_k_m(tmp_path / "v3.gguf")
    footprint = check_model(Checkpoint(path))

    printed = run("plan", path, "--device-memory", 24 * 10**9, "--nodes", "512G").stdout

    assert 16.1e9 < footprint.weight_values < 16.3e9  # 17.1 billion, less the embeddings
    assert footprint.gpu_weight_bytes < 1.05 * footprint.weight_bytes
    context, with_q8 = re.search(
        r"context +([\d,]+) .*\n +([\d,]+) with --kv-type q8", printed
    ).groups()
    assert 32_000 < int(context.replace(",", "")) < int(with_q8.replace(",", ""))


@pytest.mark.parametrize(
    ("architecture", "needed"),
    [  # for a token, in f16: layers, times keys and values, and what an indexer keeps
        long("qwen4exp", 12 * (2 * 2 * 256 + 128 / 4) * 2),
        long("glm5-next", 11 * (512 + 128 / 4) * 2),
        ("deepseek4", (21 * (512 + 128) / 4 + 20 * 512 / 128) * 2),
    ],
)
def test_the_newest_families_keep_little_more_than_they_need(architecture, needed, tmp_path):
    path = tmp_path / "whole.gguf"
    leave_sparse(path, newest.start_file(path, architecture, is_whole=True)[0])

    printed = run("plan", path, "--device-memory", "24G", "--context", 128_000).stdout

    assert re.search("context +128,000 tokens", printed)
    kept = check_model(Checkpoint(path)).cache_bytes(128_000 // 32, 512, "f16")
    assert 1 <= kept / (128_000 * needed) < 1.1


def test_a_gpu_that_holds_too_little_is_compared_with_q8_and_the_host(tiny):
    checkpoint = Checkpoint(tiny.gguf)
    footprint = replace(check_model(checkpoint), cache_values=1024, cache_blocks=32)

    memory = DeviceMemory(3 * 128 * 2048 // 2, 0, footprint, False)
    divider = Divider(ExpertSizes.of(checkpoint), memory, Costs(0.25, 0.5), 1024, is_fast=False)

    offered = divider.alternatives(CacheConfig(), 128)

    assert offered == {"--kv-type q8": 224, "--device cpu": 1024}


def test_a_cache_that_the_host_cannot_hold_gets_a_warning(services, tiny):
    """Its memory is taken only as it fills, so the start would not show it."""
    node = services.expert(tiny.gguf)
    scarce = patched(
        "from attention_service.runner import fitting", "fitting.host_bytes = lambda *_: 1 << 30"
    )
    flags = "--device", "cpu", "--kv-tokens", 4_000_000  # of 384 bytes each

    service = services.attention(tiny.gguf, [node], *flags, wrapper=scarce)

    service.wait_for_log(r"--kv-tokens 4000000 is more than the \d+ that fit")
