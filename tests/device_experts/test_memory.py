"""How a GPU's memory is divided between the context and the experts."""

import re
from dataclasses import replace

import pytest

from attention_service.memory.division import Divider
from attention_service.memory.expert_memory import ExpertSizes
from attention_service.memory.footprint import ModelFootprint
from attention_service.memory.sizing import DeviceMemory
from attention_service.scheduling.costs import Costs
from benchmarks.models import qwen
from benchmarks.models.random_models import leave_sparse
from moesplit import MoesplitError
from moesplit.config.groups import CacheConfig
from moesplit.config.parse import size_or_auto
from tests.support.services import run

GIB = 1 << 30
TOKEN_BYTES = 96 << 10
FOOTPRINT = ModelFootprint(
    cache_values=TOKEN_BYTES // 2, cache_blocks=1536, widest=4096, hidden=2048
)
SIZES = ExpertSizes((2_654_208, 3_059_712) * 24, 128, 0, 45056)  # as in Qwen3-30B


def divider_of(gib, trained=262144, is_fast=True, sizes=SIZES):
    memory = DeviceMemory(int(gib * GIB), GIB, FOOTPRINT, False)
    return Divider(sizes, memory, Costs(1 / 16, 0.8), trained, is_fast)


def divided(gib, trained=262144, is_fast=True, sizes=SIZES, **flags):
    division = divider_of(gib, trained, is_fast, sizes).divide(CacheConfig(**flags))
    return division.experts, division.limits(trained)


@pytest.mark.parametrize("gib", [6, 8, 12, 16, 24, 32, 80])
@pytest.mark.parametrize("trained", [4096, 40960, 1 << 20])
def test_the_parts_fit_the_device_and_leave_little_idle(gib, trained):
    experts, limits = divided(gib, trained)

    working = GIB + limits.step_tokens * (FOOTPRINT.activation_bytes + SIZES.token_bytes)
    held = experts.cache_bytes + experts.buffer_bytes + limits.pages * 32 * TOKEN_BYTES
    assert GIB + working + held <= gib * GIB
    assert experts.holds_all or GIB + working + held > (gib - 0.1) * GIB
    assert limits.context >= min(trained, 32768 if gib >= 12 else 8192)


def test_biases_are_counted():
    plain, _ = divided(12, 4096)
    biased, _ = divided(12, 4096, sizes=replace(SIZES, bias_bytes=GIB))

    assert plain.cache_bytes - biased.cache_bytes == pytest.approx(GIB, rel=0.01)


def test_a_huge_context_is_capped_so_that_experts_get_most():
    experts, limits = divided(20, trained=1 << 20)

    assert experts.cache_bytes == pytest.approx(2 * limits.context * TOKEN_BYTES, rel=0.01)
    assert divided(20, trained=1 << 20, device_experts=0)[1].context > 3 * limits.context


def test_a_context_that_is_asked_for_comes_first():
    largest = divided(12, device_experts=0)[1].context

    experts, limits = divided(12, context=80000)

    assert limits.context == 80000
    assert 0 < experts.cache_bytes < divided(12)[0].cache_bytes
    assert divided(12, context=largest)[0] is None
    assert divided(12, kv_tokens=4096)[0].cache_bytes > 8 * GIB


def test_a_model_that_fits_whole_has_no_buffers_and_the_rest_for_its_context():
    experts, limits = divided(32)

    assert experts.holds_all
    assert experts.buffer_bytes == 0
    assert limits.context > 130_000


def test_steps_grow_for_streaming_within_the_memory():
    assert divided(12, stream_experts="never")[1].step_tokens == 2048
    assert divided(12)[1].step_tokens == 8192
    assert 2048 < divided(5.5, trained=4096)[1].step_tokens < 8192
    assert divided(12, chunk_tokens=16384)[0].cache_bytes < divided(12)[0].cache_bytes - GIB


def test_a_long_context_shrinks_the_step_before_it_ends_the_streaming():
    experts, limits = divided(12, context=95000)

    assert experts.buffer_bytes
    assert limits.context == 95000
    assert divided(12, device_experts=0)[1].step_tokens < limits.step_tokens < 8192


def test_memory_that_would_cache_next_to_nothing_goes_to_the_step():
    huge = replace(SIZES, by_layer=(25 << 20,) * 58, token_bytes=400_000)

    experts, limits = divided(12, sizes=huge)

    assert experts.cache_bytes
    assert divided(12, sizes=huge, device_experts=GIB)[1].step_tokens < limits.step_tokens == 8192


@pytest.mark.parametrize("gib", [8, 12, 20, 24])
def test_each_flag_that_is_advised_gives_the_context_that_is_promised(gib):
    advice = divider_of(gib).alternatives(CacheConfig(), divided(gib)[1].context)

    assert advice["--kv-type q8"] == divided(gib, kv_type="q8")[1].context
    assert advice["--device-experts 0"] == divided(gib, device_experts=0)[1].context


def test_what_each_flag_leaves_to_the_nodes():
    assert divided(12, device_experts=0)[0] is None
    assert divided(12, is_fast=False)[0] is None
    assert divided(3.5)[0] is None
    only_streams, _ = divided(12, device_experts=0, stream_experts="always")
    assert only_streams.cache_bytes == 0 < only_streams.buffer_bytes
    assert divided(12, device_experts=GIB)[0].cache_bytes == pytest.approx(GIB, rel=0.01)
    assert divided(80, device_experts=1 << 40)[0].cache_bytes == SIZES.total_bytes


def test_a_cache_that_does_not_fit_names_its_flag():
    with pytest.raises(MoesplitError, match=r"for experts .* a lower --device-experts"):
        divided(12, device_experts=11 * GIB)
    with pytest.raises(MoesplitError, match=r"--device-experts 1\.0 KiB holds no expert"):
        divided(12, device_experts=1024, stream_experts="never")


@pytest.mark.parametrize(
    ("text", "value"), [(" Auto", "auto"), ("0", 0), ("0G", 0), ("1.5GiB", 3 * GIB // 2)]
)
def test_sizes_as_people_type_them(text, value):
    assert size_or_auto(text) == value


@pytest.mark.parametrize("text", ["8", "40%", "-1", "all", ""])
def test_others_are_refused(text):
    with pytest.raises(MoesplitError, match="is not auto, 0, or a size such as 8G"):
        size_or_auto(text)


def test_plan_shows_the_division(tmp_path):
    path = tmp_path / "model.gguf"
    leave_sparse(path, qwen.start_file(path, replace(qwen.MODELS["qwen3-30b"], vocabulary=512)))

    text = run("plan", path, "--device-memory", "12G").stdout

    parts = dict(re.findall(r"^  (\w+) .*?([\d.]+ [MG]iB)(?:[,;]| for a|$)", text, re.M)[:5])
    gib = {name: float(size[:-4]) / (1024 if "M" in size else 1) for name, size in parts.items()}
    assert list(gib) == ["weights", "working", "experts", "buffers", "KV"]
    assert sum(gib.values()) == pytest.approx(12, abs=0.2)
    share = int(re.search(r"which is (\d+)% of the 16\.\d GiB", text)[1])
    assert share == pytest.approx(100 * gib["experts"] / 16.3, abs=1)
    whole = run("plan", path, "--device-memory", "24G").stdout
    assert "all of them" in whole
    assert "requests fail" not in whole
