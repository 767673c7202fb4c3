"""The scheduler and the pages, against a model of the cache that knows what every slot holds."""

from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from attention_service.batch import Limits
from attention_service.scheduling.costs import Costs
from attention_service.scheduling.drafts import Draft, Drafter, worthwhile
from attention_service.scheduling.pages import PagePool
from attention_service.scheduling.scheduler import Scheduler
from attention_service.scheduling.sequence import Sequence
from tests.support.backends import PAGE

COSTS = Costs(sparsity=0.25, expert_share=0.67)


class World:
    """A slot holds a digest of its salt and of every token up to its own, as real keys do."""

    def __init__(self, pages=40, step_tokens=200, sequences=4, step_s=1.0):
        self.limits = Limits(pages, step_tokens, sequences, outputs=20)
        self.slots, self.live, self.ended = [[None] * PAGE for _ in range(pages)], [], []
        self.pool = PagePool(pages, self._copy)
        self.scheduler = Scheduler(self.limits, self.pool, COSTS, step_s)
        self.computed, self.scored = 0, {}

    def _copy(self, source, target):
        self.slots[target] = list(self.slots[source])

    def add(self, prompt, wanted=1, salt="", scoring=False, drafting=False):
        drafter = Drafter(15) if drafting else None
        sequence = Sequence(
            list(prompt), len(prompt) + wanted, salt, 0 if scoring else None, drafter
        )
        self.scored[sequence] = 0 if scoring else len(prompt) - 1
        self.live.append(sequence)
        self.scheduler.add(sequence)
        return sequence

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        self.live.remove(sequence)
        self.ended.append(sequence.token_ids)

    def holders(self):
        return Counter(page for sequence in self.live for page in sequence.page_ids)

    def step(self, tokens_per_s=1e9, meanwhile=lambda: None, dropped=False):
        step = self.scheduler.next_step()
        holders, sizes = self.holders(), [len(chunk.token_ids) for _, chunk in step]
        assert bool(step) == bool(self.live)
        assert len(step) <= self.limits.sequences
        assert sum(sizes) <= self.limits.step_tokens
        assert sum(chunk.outputs for _, chunk in step) <= self.limits.outputs
        for sequence, chunk in step:
            digest = sequence.salt
            for position, token in enumerate(
                [*sequence.token_ids[: chunk.start], *chunk.token_ids]
            ):
                digest, page = hash((digest, token)), chunk.pages[position // PAGE]
                if position >= chunk.start:
                    assert holders[page] == 1, "a shared page was written"
                    self.slots[page][position % PAGE] = None if dropped else digest
                else:
                    assert self.slots[page][position % PAGE] == digest
        meanwhile()
        if not dropped:
            self.computed += sum(sizes)
            self.scheduler.observe(step, sum(sizes) / tokens_per_s)
            for sequence, chunk in step:
                if sequence in self.live:
                    self._advance(sequence, chunk)
        return sizes

    def _advance(self, sequence, chunk):
        ids, end = sequence.token_ids, chunk.start + len(chunk.token_ids)
        for position in range(end - chunk.outputs, end):
            assert position == self.scored[sequence], "logits were skipped or given twice"
            self.scored[sequence] += 1
            sequence.wants_from = position + 1 if position + 1 < len(ids) else None
            if position + 1 == len(ids):
                ids.append(len(ids) % 3 if len(ids) % 23 else 7)  # mostly as a draft would guess
                if ids[-1] not in chunk.token_ids[position + 1 - chunk.start :][:1]:
                    break
        assert len(ids) <= sequence.last_length
        self.scheduler.advance(sequence, chunk)
        if len(ids) == sequence.last_length:
            self.remove(sequence)

    def finish(self):
        for _ in range(5000):
            if not self.step():
                return
        raise AssertionError("a request never ended")

    def run(self, prompt, wanted=1, **options):
        sequence = self.add(prompt, wanted, **options)
        self.finish()
        return sequence


class Traffic(RuleBasedStateMachine):
    """Seven pages for up to four running sequences, so eviction and preemption are the rule."""

    def __init__(self):
        super().__init__()
        self.world = World(pages=7, step_tokens=50)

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
            self.world.add(prompt, min(wanted, room), salt, scoring and not fork, drafting)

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

    def teardown(self):
        self.world.finish()
        assert len({self.world.pool.take().index for _ in range(7)}) == 7
        assert not self.world.pool._roots


TestTraffic = Traffic.TestCase
TestTraffic.settings = settings(max_examples=120, stateful_step_count=30)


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
        return [worthwhile([drafter.draft(text[:n])], 99, COSTS)[0] for n in range(200, len(text))]

    noise, file = rng.integers(0, 6, 900).tolist(), rng.integers(0, 5000, 200).tolist()

    assert sum(sizes(noise)[200:]) < 10
    assert sizes(file + file)[60:] == [15] * 140


def test_a_guess_must_be_surer_where_it_wakes_more_experts():
    even = [Draft([1], [0.6])]

    assert worthwhile(even, 9, Costs(sparsity=0.25, expert_share=0.3)) == [1]
    assert worthwhile(even, 9, Costs(sparsity=0.02, expert_share=0.9)) == [0]
