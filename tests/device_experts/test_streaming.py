"""Which of a prompt's experts are copied, and when."""

import numpy as np
import pytest

from attention_service.backends.device_experts.split import Demand, Rate, Source, Split
from attention_service.batch import Limits
from attention_service.scheduling.costs import Costs
from attention_service.scheduling.pages import PagePool
from attention_service.scheduling.scheduler import Scheduler
from attention_service.scheduling.sequence import Sequence
from tests.support.device_experts.parts import SharingNode, attach
from tests.support.device_experts.steps import Served

MB = 10**6
EVEN = np.full(100, 94)  # a node's work for each is 100 tokens' worth
NOWHERE = np.zeros(100, np.bool_)
PINNED = np.full(100, Source.PINNED)


def measured(copy_ms, node_ms, device_ms=1e-6):
    """The milliseconds for one of the even experts, of a MB."""
    split = Split(always=False)
    split.copies[Source.PINNED].observe(MB, copy_ms / 1000)
    split.nodes.observe(100 * MB, node_ms / 1000)
    split.device.observe(110 * MB, device_ms / 1000)
    split.wire.observe(1, 1e-15)
    return split


@pytest.mark.parametrize(
    ("times", "copied"), [((1, 1), 50), ((1, 3), 75), ((9, 1), 10), ((1, 1, 4), 20), ((200, 1), 0)]
)
def test_both_sides_finish_together(times, copied):
    assert len(measured(*times).choose(Demand(EVEN, 2, NOWHERE, PINNED, MB))) == copied


def test_the_split_follows_a_node_that_slows_down():
    split = measured(1, 1)

    for _ in range(20):
        split.nodes.observe(100 * MB, 4 / 1000)

    assert len(split.choose(Demand(EVEN, 2, NOWHERE, PINNED, MB))) == 80


def test_the_wire_counts_against_the_nodes():
    split = measured(1, 1e-6)
    split.wire = Rate(4700 / 0.08)  # all tokens take 80 ms, and three in four are sent for half

    assert len(split.choose(Demand(EVEN, 2, NOWHERE, PINNED, MB))) in (55, 56)


def test_earlier_copies_count_against_the_device():
    assert len(measured(1, 1).choose(Demand(EVEN, 2, NOWHERE, PINNED, MB), backlog_s=0.04)) == 30


def test_the_busiest_go_first_and_those_with_few_tokens_never():
    tokens = np.array([7, 500, 0, 9, 90, 1])

    chosen = measured(1e-6, 1).choose(Demand(tokens, 2, NOWHERE[:6], PINNED[:6], MB))

    assert chosen.tolist() == [1, 4, 3]


def test_pinned_experts_go_before_those_from_the_file():
    sources = np.array([Source.FILE, Source.PINNED, Source.NONE, Source.NONE] * 25)
    split = measured(1, 0.2)
    split.copies[Source.FILE].observe(MB, 0.05)

    assert set(sources[split.choose(Demand(EVEN, 2, NOWHERE, sources, MB))]) == {Source.PINNED}


@pytest.mark.parametrize(("times", "copied"), [((1000, 1), 1), ((1, 1000), 99)])
def test_a_probe_leaves_each_side_something_to_be_timed_on(times, copied):
    assert len(measured(*times).choose(Demand(EVEN, 2, NOWHERE, PINNED, MB), probes=True)) == copied


def test_every_expert_that_is_not_cached_is_copied_once(file):
    served = Served(file, 0.5, "always")
    served.steps.change_topic(strength=0)

    served.steps.run(200)

    status = served.experts.status()
    total = sum(8 * stack.form.nbytes for stack in served.experts.cache.stacks.values())
    assert status.streamed_bytes == total - status.cache_bytes
    assert status.hits + status.misses == 8  # the last token's choices
    assert served.nodes.sent == []


def test_decoding_streams_nothing(file):
    served = Served(file, 0.5, "always")

    served.steps.run(16)

    assert served.experts.status().streamed_bytes == 0


def test_a_step_measures_the_rates(file):
    served = Served(file, 0.25, "auto")
    clock = iter(range(0, 10**9, 1000))
    served.nodes.spent_ns = lambda: (next(clock), 0)

    served.steps.run(200)

    split = served.experts.streamer.split
    assert all(
        rate.seconds for rate in (split.copies[Source.FILE], split.device, split.nodes, split.wire)
    )


def test_the_next_layers_copies_start_before_its_choices_are_known(file):
    served = Served(file, 0, "always")
    node = SharingNode(file)
    attach(served.experts, served.nodes, node)
    served.steps.change_topic(strength=0)
    sizes = [stack.form.nbytes for stack in served.experts.cache.stacks.values()]
    streamed = []

    served.steps.run(
        200, between_layers=lambda: streamed.append(served.experts.status().streamed_bytes)
    )

    node.close()
    ahead = (streamed - 8 * np.cumsum(sizes))[:3] / sizes[1:]
    assert ahead.tolist() == [6, 6, 0]  # the last layer has only the tokens that need logits
    assert streamed[-1] == 8 * sum(sizes)


def test_a_long_streamed_step_does_not_make_watched_ones_too_long():
    def seconds(tokens):
        """All copies take 0.8 s, and the nodes alone 1 ms for a token."""
        return min(0.8 + tokens / 50_000, tokens / 1000)

    limits = Limits(pages=2048, step_tokens=8192)
    costs = Costs(0.25, 0.8, streams=True)
    scheduler = Scheduler(limits, PagePool(limits.pages, lambda *_: None), costs, step_s=0.3)

    def step():
        chunks = scheduler.next_step()
        tokens = sum(len(chunk.token_ids) for _, chunk in chunks)
        for sequence, chunk in chunks:
            sequence.token_ids += [1] * chunk.outputs
            scheduler.advance(sequence, chunk)
        scheduler.observe(chunks, seconds(tokens))
        return tokens

    scheduler.add(Sequence([1] * 8192, last_length=9000))
    assert step() == 8192
    scheduler.add(Sequence([2] * 9000, last_length=9001))

    sizes = [step() for _ in range(8)]

    assert max(map(seconds, sizes)) <= 0.32
    assert sizes[-1] > 200
