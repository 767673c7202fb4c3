"""What a replayed decode layer asks of a GPU."""

import re
from pathlib import Path

import pytest
import torch

from attention_service import models
from attention_service.backends.torch.ops import TorchOps
from benchmarks.models.families import FAMILIES, write_family
from moesplit.weights.checkpoint import Checkpoint
from tests.support.models.families import NEWEST

launches = pytest.importorskip("benchmarks.gpu.launches", reason="needs Triton")


def count(name, folder, tokens=1):
    return launches.count_layer(write_family(folder / "model.gguf", FAMILIES[name]), tokens)


@pytest.mark.parametrize("tokens", [1, 8, 64])
def test_a_qwen3_layer_has_ten_launches_two_copies_and_one_wait(tokens, tmp_path):
    counts = count("Qwen3", tmp_path, tokens)

    assert (len(counts.launches), counts.copies, counts.waits) == (10, 2, 1), counts


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_has_the_counts_in_the_docs_and_launches_no_torch_op(name, tmp_path):
    page = (Path(__file__).parents[2] / "docs/gpu-step.md").read_text()
    [documented] = re.findall(rf"^\|(?:.*; )?{re.escape(name)}(?:;[^|]*)?\|(\d+)\|", page, re.M)

    counts = count(name, tmp_path)

    assert (len(counts.launches), counts.copies, counts.waits) == (int(documented), 2, 1), counts
    assert not [launch for launch in counts.launches if launch.startswith("aten")]


def test_every_other_family_also_has_two_copies_and_one_wait(tiny_model, kimi_k3):
    paths = [*(tiny_model(variant).gguf for variant in NEWEST), kimi_k3]

    counts = list(map(launches.count_layer, paths))

    assert {(each.copies, each.waits) for each in counts} == {(2, 1)}
    counted = [each.architecture for each in (*FAMILIES.values(), *map(Checkpoint, paths))]
    assert set(map(models._FAMILIES.get, counted)) == set(models._FAMILIES.values())


def test_torch_ops_count_but_views_and_allocations_do_not():
    x, log = torch.empty(4, 4, device="meta"), launches.DeviceLog()

    with log.listening():
        x.T.contiguous(), torch.cat([x, x]), x.new_zeros(1), x.copy_(x.T), x.copy_(torch.ones(4))
        x.view(torch.int32).flatten().split(2), torch.empty_like(x), x.contiguous()

    assert log.events == ["aten.clone", "aten.cat", "aten.new_zeros", "aten.copy_", "copy"]


def test_a_plain_router_takes_more_launches_but_still_one_copy_each_way(tmp_path, monkeypatch):
    monkeypatch.setattr(launches.TritonOps, "route", TorchOps.route)

    counts = count("Qwen3", tmp_path)

    assert {"aten.topk", "aten.cat"} < set(counts.launches)
    assert (counts.copies, counts.waits) == (2, 1)
