"""What the cache holds, what reaches the nodes, and what is counted."""

import os
import shutil
from dataclasses import replace

import numpy as np
import pytest

from attention_service.backends.device_experts.copier import Copier
from attention_service.backends.device_experts.policy import CachePolicy
from moesplit._kernels import MissFilter
from tests.support.device_experts.parts import ExactNodes
from tests.support.device_experts.steps import Served


def test_it_follows_the_text_until_no_layer_makes_a_hop(file):
    served = Served(file, share=0.4)
    for _ in range(2):
        served.steps.change_topic(strength=1000)  # every token takes the same two experts
        served.decode(60)
        served.nodes.sent.clear()

        served.decode(3)

        assert served.nodes.sent == []


def test_only_misses_reach_the_nodes_and_the_counts_say_so(file):
    served = Served(file, share=0.5)
    table = served.table.copy()

    chosen = served.steps.run(6)

    misses = [np.where(table[layer][ids] < 0, ids, -1) for layer, ids in enumerate(chosen)]
    expected = [(layer, ids[(ids >= 0).any(1)].tolist()) for layer, ids in enumerate(misses)]
    assert [(layer, ids.tolist()) for layer, ids in served.nodes.sent] == [
        each for each in expected if each[1]
    ]
    status = served.experts.status()
    last_misses = sum((ids[-1] >= 0).sum() for ids in misses)  # the one token that needs logits
    assert (status.hits, status.misses) == (8 - last_misses, last_misses)


def test_steps_go_on_while_a_fill_hangs(file):
    served = Served(file, share=0.4)
    served.steps.change_topic(strength=1000)

    for _ in range(20):
        served.steps.run(1)

    assert len(served.filler.jobs) == 1
    assert served.experts.status().fills == 0
    served.decode(2)
    status = served.experts.status()
    assert status.fills == 1
    assert status.filled_bytes in {
        stack.form.nbytes for stack in served.experts.cache.stacks.values()
    }


@pytest.mark.parametrize("streaming", ["never", "always"])
def test_a_prompt_does_not_flush_it(file, streaming):
    served = Served(file, 0.25, streaming)
    served.steps.change_topic(strength=1000)
    served.decode(60)
    before = served.table.copy()

    served.steps.change_topic(strength=1000)
    for _ in range(3):
        served.steps.run(500)
        served.filler.run()

    assert np.array_equal(served.table, before)


def test_a_model_that_fits_whole_needs_no_node_and_no_buffer(file):
    served = Served(file, share=1, streaming="always")

    for tokens in (100, 1):
        served.steps.run(tokens)

    status = served.experts.status()
    assert served.nodes.sent == []
    assert (status.slots, status.hits, status.misses) == (32, 16, 0)
    assert status.buffer_bytes == status.streamed_bytes == 0


def test_a_changed_file_gives_no_weight_and_does_not_drain_the_cache(file, tmp_path, caplog):
    own = replace(file, path=shutil.copy(file.path, tmp_path / "model.gguf"))
    served = Served(own, 0.5, "always")
    size = own.path.stat().st_size
    with own.path.open("r+b") as opened:
        opened.seek(size // 4)
        opened.write(bytes(size - size // 4))
    os.utime(own.path, (1, 1))

    served.decode(30)
    served.steps.run(100)

    assert caplog.text.count("has changed since it was opened") == 1
    assert (served.table >= 0).sum() >= 15


def test_the_policy_keeps_to_its_budget_and_fills_the_best_first():
    policy = CachePolicy([100, 300], 8, {100: 4, 300: 4})
    for fill in policy.first_fills():
        policy.finish(fill)
    uses = np.zeros((2, 8), np.int32)
    uses[1, 7] = 1
    for step in range(20):
        uses[:, 4:7] = step >= 10
        policy.observe(uses)

    fills = policy.plan(400)

    assert (fills[0].row, fills[0].expert) == (1, 7)
    assert 300 <= sum([100, 300][fill.row] for fill in fills) <= 400
    assert (policy.table >= 0).sum() == 8 - len(fills)


def test_one_use_displaces_nothing():
    policy = CachePolicy([100], 8, {100: 4})
    for fill in policy.first_fills():
        policy.finish(fill)

    policy.observe(np.array([[0, 0, 0, 0, 0, 0, 0, 64]], np.int32))

    assert policy.plan(1000) == []


@pytest.mark.parametrize(
    ("layer", "expert", "cause"), [(2, 0, "layer 2 has no"), (0, 0, "layer 0"), (1, 4, "expert 4")]
)
def test_the_filter_refuses_what_is_outside_its_table(file, layer, expert, cause):
    misses = MissFilter([1], np.zeros((1, 4), np.int32), np.zeros((1, 4), np.int32))
    misses.start_step(ExactNodes(file), np.zeros(1, np.int32))
    ones = np.ones((1, 1), np.float32)

    with pytest.raises(ValueError, match=cause):
        misses.send(layer, ones, np.array([[expert]], np.int32), ones)


def test_a_fill_that_fails_is_logged_and_later_ones_work(file, caplog):
    served = Served(file, share=0.4)
    served.steps.change_topic(strength=1000)

    def fail(*_):
        raise OSError("a passing fault")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Copier, "copy", fail)
        served.decode(10)
    served.decode(60)
    served.nodes.sent.clear()
    served.decode(3)

    assert caplog.text.count("a passing fault") == 1
    assert served.nodes.sent == []
