"""The estimate of speed, on cases that can be worked out by hand."""

import pytest

from attention_service.models import check_model
from attention_service.plan.estimate import Estimator, Network, Nodes
from moesplit.bench.roofline import Roofline
from moesplit.weights.checkpoint import Checkpoint
from tests.support.fleets import EXPERT_BYTES
from tests.support.models.families import HIDDEN, LAYERS

INSTANT = Roofline(1e30, 1e30)
HOP_S = LAYERS * 48e-6


@pytest.fixture
def estimator(tiny):
    checkpoint = Checkpoint(tiny.gguf)
    estimator = Estimator(checkpoint, check_model(checkpoint), INSTANT, cached=0)
    estimator.top_k = checkpoint.size("expert_used_count")
    return estimator


def test_decode_waits_for_the_node_with_most_to_read_and_for_the_round_trips(estimator):
    node = Roofline(1e6, 1e30)
    read_s = LAYERS * estimator.top_k * EXPERT_BYTES / 0.75e6
    far = Network(1e30, 0.5, is_compact=True)

    assert 1 / estimator.decode(Nodes([1], [node])) == pytest.approx(read_s + HOP_S)
    assert 1 / estimator.decode(Nodes([1], [INSTANT], network=far)) == pytest.approx(
        LAYERS / 2 + HOP_S
    )
    by_width = 1 / estimator.decode(Nodes([0.5] * 2, [node] * 2, by_width=True))
    assert by_width == pytest.approx(read_s / 2 + 2 * HOP_S)
    assert 1.2 * by_width < 1 / estimator.decode(Nodes([0.5] * 2, [node] * 2)) < read_s


def test_prefill_is_bound_by_the_fuller_direction_of_the_link_or_by_both_in_turn(estimator):
    link = Network(1000, 0, is_compact=False)
    back_s = LAYERS * 4 * HIDDEN / 1000
    out_s = back_s + LAYERS * 8 * estimator.top_k / 1000

    assert 1 / estimator.prefill(Nodes([1], [INSTANT], network=link)) == pytest.approx(out_s)
    in_turn = Nodes([1], [INSTANT], network=link, overlaps=False)
    assert 1 / estimator.prefill(in_turn) == pytest.approx(out_s + back_s)
