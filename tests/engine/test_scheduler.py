"""The scheduler, the pages and the states, against a model of the cache."""

from collections import Counter
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from attention_service.scheduling.costs import Costs
from attention_service.scheduling.disk_threads import DiskThreads
from attention_service.scheduling.drafts import Draft, Drafter, worthwhile
from moesplit.host.disk_cache import DiskCache
from tests.support.cache_model import COSTS, World
from tests.support.models.backends import PAGE

KINDS = [
    {},
    *({"states": states} for states in (3, 7, 12, 40)),
    *({"window": window, "window_pages": 6} for window in (1, 33, 34)),
    {"window": 20, "window_pages": 12},
]


class Traffic(RuleBasedStateMachine):
    """Seven pages for up to four running sequences, so eviction and preemption are the rule."""

    @initialize(kind=st.sampled_from(KINDS), has_disk=st.booleans())
    def start(self, kind, has_disk):
        self.folder = TemporaryDirectory()
        disk = DiskThreads(DiskCache(Path(self.folder.name), 150_000)) if has_disk else None
        self.make = partial(World, pages=7, step_tokens=50, disk=disk, **kind)
        self.world = self.make()

    @precondition(lambda self: self.world.disk)
    @rule(damaged=st.integers(0, 99))
    def restart(self, damaged):
        self.world.finish()
        self.world.await_disk()
        for path in sorted(Path(self.folder.name).iterdir())[damaged::40]:
            path.write_bytes(path.read_bytes()[:-1] + b"?")
        ended = self.world.ended
        self.world = self.make()
        self.world.ended = ended

    @rule(
        source=st.integers(0, 99),
        kept=st.integers(0, 170),
        fresh=st.integers(0, 70),
        wanted=st.integers(1, 100),
        forks=st.integers(1, 3),
        salt=st.sampled_from(["", "", "other"]),
        scoring=st.booleans(),
        drafting=st.booleans(),
    )
    def arrive(self, source, kept, fresh, wanted, forks, salt, scoring, drafting):
        known = [[], *self.world.ended, *(sequence.token_ids for sequence in self.world.live)]
        prompt = [*known[source % len(known)][:kept], *[source] * fresh][: 7 * PAGE - 1] or [1]
        for fork in range(forks):
            room = 7 * PAGE - len(prompt)
            added = self.world.add(
                prompt, min(wanted, room), salt, scoring and not fork, drafting, {7}
            )
            added.tenant = ["", "ann", "bo"][source % 3]

    @precondition(lambda self: self.world.live)
    @rule(which=st.integers(0, 99), within_step=st.booleans())
    def cancel(self, which, within_step):
        def cancel():
            self.world.remove(self.world.live[which % len(self.world.live)])

        self.world.step(meanwhile=cancel) if within_step else cancel()

    @rule(count=st.integers(1, 40))
    def steps(self, count):
        for _ in range(count):
            self.world.step()

    @rule()
    def dropped_step(self):
        self.world.step(dropped=True)

    @invariant()
    def every_page_is_held_or_available(self):
        holders = self.world.holders()
        assert len(holders) + self.world.pool.available == 7
        assert all(p.holders == holders[p.index] for s in self.world.live for p in s.pages)

    @invariant()
    def every_state_is_held_or_available(self):
        held = Counter(state for s in self.world.live for state in [s.state, *s.saves] if state)
        held.update(r.state for r in self.world.scheduler._restores.values() if r.state)
        pool = self.world.scheduler.states
        assert len({state.index for state in held}) + pool.available == pool.count
        assert all(state.holders == count for state, count in held.items())

    @invariant()
    def every_window_page_is_held_or_available(self):
        held = Counter(s.pages[index].window for s in self.world.live for index in s.windows)
        assert all(window.holders == count for window, count in held.items())
        assert not self.world.windows or len({w.index for w in held}) == self.world.windows.used

    def teardown(self):
        self.world.finish()
        if self.world.disk:
            self.world.disk.close()
        self.folder.cleanup()
        pool = self.world.scheduler.states
        assert len({pool.take(0).index for _ in range(pool.count)}) == pool.count
        assert not pool._snapshots
        assert len({self.world.pool.take().index for _ in range(7)}) == 7
        assert not self.world.pool._roots


TestTraffic = Traffic.TestCase
TestTraffic.settings = settings(max_examples=60, stateful_step_count=30)


def test_a_second_turn_computes_only_what_is_new():
    world = World()
    first = world.run(range(100, 200), 20)

    second = world.run([*first.token_ids, 5, 6, 7])

    assert second.cached == 119  # the answer's last token was never run
    assert world.run(second.token_ids[:64]).cached == 63
    assert world.run([*second.token_ids[:70], 9, 9]).cached == 70
    assert world.run(first.token_ids, salt="another tenant").cached == 0


def test_requests_that_arrive_together_compute_their_prefix_once():
    world, prefix = World(step_tokens=64, sequences=8), list(range(300))
    for ending in [[], [], [], [1, 2, 3], [4, 5]]:
        world.add(prefix + ending)

    world.finish()

    assert world.computed == 300 + 1 + 1 + 3 + 2


def test_the_prefix_that_has_been_idle_longest_is_evicted_from_its_end():
    world = World(pages=12)
    old, recent = world.run([1] * 4 * PAGE), world.run([2] * 6 * PAGE)

    world.run([3] * 3 * PAGE)

    assert world.pool.match("", recent.token_ids, 999).tokens == 6 * PAGE
    assert world.pool.match("", old.token_ids, 999).tokens == 3 * PAGE


def test_a_side_request_that_keeps_coming_does_not_evict_the_conversation():
    world = World(pages=12)
    conversation = world.run(range(9 * PAGE))

    for _ in range(30):
        world.run([5] * 20, 20)

    assert world.run(conversation.token_ids).cached == 9 * PAGE


def test_a_cancelled_prefill_keeps_what_it_computed():
    world = World(step_tokens=70)
    cancelled = world.add(range(500))
    world.step(), world.step()

    world.remove(cancelled)

    assert world.run(range(500)).cached == 140


def test_the_newest_is_preempted_and_resumes_from_what_is_left():
    world = World(pages=6)
    oldest, newest = world.add([1] * 60, 68), world.add([2] * 90, 30)

    world.finish()

    assert world.ended == [oldest.token_ids, newest.token_ids]
    assert (world.scheduler.preemptions, newest.cached) == (1, 0)
    assert 127 + 119 < world.computed <= 127 + 119 + PAGE


def test_a_request_that_waits_for_pages_is_not_overtaken_even_after_preemption():
    world = World(pages=6)
    sequences = [
        world.add([1] * 60, 68),
        world.add([2] * 90, 30),
        world.add([3] * 100),
        world.add([4]),
    ]

    world.finish()

    assert world.ended[:2] == [sequence.token_ids for sequence in sequences[:2]]


def test_a_prompt_evicts_only_as_far_as_it_gets():
    world = World(pages=20, step_tokens=64)
    conversation, cancelled = world.run(range(17 * PAGE)), world.add([9] * 19 * PAGE)
    world.step()

    world.remove(cancelled)

    assert world.run(conversation.token_ids).cached == 17 * PAGE


def test_others_cancellations_cost_a_prompt_at_most_one_step():
    world, dropped = World(), []
    healthy = world.add([1] * 20)

    for _ in range(2):
        doomed = world.add([2] * 500)
        step = world.scheduler.next_step()
        assert not world.scheduler.drops(step)
        world.remove(doomed)
        dropped.append(world.scheduler.drops(step))
    world.remove(healthy)

    assert dropped == [True, False]
    assert world.scheduler.drops(step)


@pytest.mark.parametrize(("salt", "cached"), [("", 64), ("another tenant", 0)])
def test_a_short_request_is_not_held_up_by_the_long_one_whose_start_it_shares(salt, cached):
    world, system = World(pages=200), list(range(64))
    world.add([1] * 2000), world.add(system + [2] * 3000)
    short = world.add([*system, 3, 3], salt=salt)

    for _ in range(1 + bool(cached)):
        world.step()

    assert short not in world.live
    assert short.cached == cached


def test_one_requests_choices_leave_places_for_others():
    world = World()
    for _ in range(9):
        world.add([1, 2], 100).request = 7
    other = world.add([3])

    world.step()

    assert other not in world.live
    assert len(world.step()) == 2


def test_a_prompt_beside_a_stream_takes_what_fits_the_step_time_and_alone_takes_all():
    world = World(pages=200, step_tokens=1000, step_s=0.5)
    talker = world.add([1, 2], 999)
    world.step()
    world.add(range(4000))

    beside = [world.step(tokens_per_s=400) for _ in range(4)]
    world.remove(talker)

    assert beside[0] == [1, COSTS.least_chunk]  # nothing has been timed yet
    assert all(first == 1 and 170 < second <= 200 for first, second in beside[1:])
    assert world.step() == [1000]


def test_a_short_prompt_overtakes_long_ones_but_the_oldest_goes_on():
    world = World(pages=200, step_tokens=100)
    world.add([1] * 900), world.add([2] * 600), world.add([3] * 20)

    assert world.step() == [50, 20, 30]


@pytest.mark.parametrize(
    ("experts", "top_k", "chunk"), [(32, 8, 512), (128, 8, 2048), (384, 8, 4096)]
)
def test_models_with_more_experts_take_larger_chunks(experts, top_k, chunk):
    assert Costs(top_k / experts, 0.5).full_chunk == chunk


def test_a_draft_continues_the_latest_of_the_longest_matches():
    start = [1, 2, 3, 4, 5, 6]
    text = [*start, 10, 0, *start, 11, 12, 0, *start[3:], 13, 9, *start]

    assert Drafter(2).draft(text).token_ids == [11, 12]
    assert Drafter(5).draft([8, 9] * 9).token_ids == [8, 9, 8, 9, 8]
    assert not Drafter(5).draft([1, 2, 3, 1]).token_ids


def test_drafts_stop_where_guesses_fail_and_grow_where_they_hold(rng):
    def sizes(text):
        drafter = Drafter(15)
        return [
            worthwhile([drafter.draft(text[:n])], 99, COSTS.of_decoding).counts[0]
            for n in range(200, len(text))
        ]

    noise, file = rng.integers(0, 6, 900).tolist(), rng.integers(0, 5000, 200).tolist()

    assert sum(sizes(noise)[200:]) < 10
    assert sizes(file + file)[60:] == [15] * 140


def test_a_guess_must_be_surer_where_it_wakes_more_experts():
    even = [Draft([1], [0.6])]

    assert worthwhile(even, 9, Costs(sparsity=0.25, expert_share=0.3).of_decoding).counts == [1]
    assert worthwhile(even, 9, Costs(sparsity=0.02, expert_share=0.9).of_decoding).counts == [0]
