from hypothesis import given
from hypothesis import strategies as st

from attention_service.batch import Limits
from attention_service.scheduler import Scheduler, Sequence
from tests.support.backends import PAGE

LIMITS = Limits(pages=6, step_tokens=50, sequences=4)


def test_decoding_goes_on_beside_a_long_prompt():
    scheduler, talker, newcomer = Scheduler(LIMITS), Sequence([1, 2]), Sequence([3] * 120)
    scheduler.add(talker)
    scheduler.next_step()
    scheduler.add(newcomer)
    steps = []

    for _ in range(3):
        talker.token_ids.append(9)
        steps.append([(len(c.token_ids), c.outputs) for _, c in scheduler.next_step()])

    assert steps == [[(1, 1), (49, 0)], [(1, 1), (49, 0)], [(1, 1), (22, 1)]]


# When it arrives, its prompt, how much it generates, and the step at which it is cancelled.
requests = st.tuples(
    st.integers(0, 30), st.integers(1, 110), st.integers(1, 80), st.integers(0, 400)
)


@given(st.lists(requests, max_size=12))
def test_every_request_ends_reads_only_its_own_tokens_and_returns_its_pages(plans):
    scheduler, cache, live = Scheduler(LIMITS), {}, {}
    for now in range(1200):
        for number, (arrival, prompt, wanted, cancel) in enumerate(plans):
            if arrival == now:
                sequence = Sequence([(number, position) for position in range(prompt)])
                live[sequence] = number, prompt + wanted, arrival + cancel
                scheduler.add(sequence)
        for sequence, (_, length, cancel) in list(live.items()):
            if len(sequence.token_ids) == length or (now == cancel and cancel < 100):
                scheduler.remove(sequence)
                del live[sequence]

        step = scheduler.next_step()

        assert bool(step) == bool(live)
        assert len(step) <= LIMITS.sequences
        assert sum(len(chunk.token_ids) for _, chunk in step) <= LIMITS.step_tokens
        for _, chunk in step:
            for position, token in enumerate(chunk.token_ids, chunk.start):
                cache[chunk.pages[position // PAGE], position % PAGE] = token
        for sequence, chunk in step:
            end = chunk.start + len(chunk.token_ids)
            assert [
                cache[chunk.pages[p // PAGE], p % PAGE] for p in range(end)
            ] == sequence.token_ids[:end]
            if chunk.outputs:
                sequence.token_ids.append((live[sequence][0], end))
    assert not live
    assert scheduler.free_pages == LIMITS.pages
