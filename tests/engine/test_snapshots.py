"""Where recurrent states are kept, and what the prefix cache makes of them."""

import signal
from contextlib import closing
from types import SimpleNamespace

import httpx
import pytest

from attention_service.scheduling.drafts import Draft
from attention_service.scheduling.pages import Page
from attention_service.scheduling.snapshots import message_starts
from attention_service.scheduling.states import StatePool
from moesplit import InferenceClient
from tests.support.cache_model import COSTS, World
from tests.support.generating import complete

START = 9  # a control token


def recurrent(states=40, **options):
    return World(**{"pages": 600, "step_tokens": 700} | options, states=states)


def text(first, length):
    return list(range(first, first + length))


def test_a_request_starts_from_the_end_of_an_earlier_prompt_or_of_its_answer():
    world = recurrent()
    first = world.run(text(100, 100), 20)

    assert world.run([*first.token_ids, 5, 6]).cached == 119
    assert world.run([*first.token_ids[:110], 5]).cached == 99
    assert world.run(first.token_ids[:100]).cached == 99
    assert world.run(first.token_ids, salt="another tenant").cached == 0


def test_a_rewritten_answer_costs_only_the_message_that_it_is_in():
    world, history = recurrent(), [START, *text(100, 300), START, *text(500, 150)]
    world.run([*history, START, 20, 21, START, 22], 30, controls={START})

    assert world.run([*history, START, 20, 21, 30, 31], controls={START}).cached == len(history)
    assert world.run([*history[:302], 40, 41], controls={START}).cached == 301


def test_messages_start_at_their_first_control_token_and_short_ones_are_passed_over():
    ids = [*[START] * 2, *text(100, 200), START, 5, START, *text(100, 50), START, *text(100, 30)]

    assert message_starts([*ids, START, 5, START, 6], {START}) == [202, len(ids)]
    assert message_starts(text(100, 50), {START}) == []


@pytest.mark.parametrize("kept", [513, 4000, 5119, 10_200])
def test_an_edit_anywhere_keeps_most_of_what_comes_before_it(kept):
    world = recurrent(states=80, step_tokens=4096)
    world.run(text(100, 10_240))

    assert world.run([*text(100, kept), 5]).cached >= 0.8 * kept


def test_a_place_where_requests_part_is_kept_from_the_second_on():
    world = recurrent()

    assert [world.run([*text(100, 300), end, end]).cached for end in (1, 2, 3)] == [0, 0, 300]


def test_requests_that_arrive_together_compute_their_prefix_once():
    world = recurrent(step_tokens=64, sequences=8)
    for ending in [[], [], [1, 2, 3], [4, 5]]:
        world.add(text(100, 150) + ending)
    world.add([*text(100, 70), 6, 7])

    world.finish()

    assert world.computed == 150 + 1 + 3 + 2 + 2


def test_a_long_prompt_does_not_push_the_conversations_out():
    world = recurrent(states=16, step_tokens=4096)
    chats = [world.run(text(first, 50), 5) for first in (100, 200)]

    world.run(text(1000, 16_000))

    assert min(world.run([*chat.token_ids, 5]).cached for chat in chats) >= 49


def test_a_cancelled_or_preempted_request_keeps_what_it_computed():
    world = recurrent(step_tokens=70)
    cancelled = world.add(text(100, 500))
    world.step(), world.step()
    world.remove(cancelled)
    assert world.run(text(100, 500)).cached == 140

    world = recurrent(pages=7)
    world.add([1] * 60, 45), world.add([2] * 90, 60)
    world.finish()
    # Its last page went to the other, so it resumed from the end of its prompt.
    assert (world.scheduler.preemptions, world.computed) == (1, 104 + 149 + (126 - 89))


def test_no_more_run_at_once_than_have_states():
    world = recurrent(states=7)
    for first in (100, 200, 300):
        world.add(text(first, 5), 9)

    assert world.step() == [5, 5]


def chat(world, history, answer_tokens=40):
    """The prompt opens a thought that the history will lack. Returns the share that was cached."""
    sequence = world.run([*history, START, 20, 21], answer_tokens, controls={START})
    return sequence.cached / len(sequence.token_ids)


@pytest.mark.parametrize(("states", "count"), [(6, 2), (12, 3), (24, 8)])
def test_few_states_keep_every_conversation_that_takes_turns(states, count):
    world = recurrent(states, pages=1200, step_tokens=4096)
    histories, shares = [[START, *text(100 + n, 4000)] for n in range(count)], []

    for turn in range(3):
        for history in histories:
            shares.append(chat(world, history))
            history += [START, 20, *text(turn, 30), START, *text(300, 30)]

    assert min(shares[count:]) > 0.9


def test_a_tool_loop_keeps_the_place_from_which_the_next_user_turn_rewrites_it():
    world, question = recurrent(12, step_tokens=4096), [START, *text(100, 700)]
    for rounds in range(30):
        chat(world, question + [START, 20, 21, *text(200, 60), START, *text(300, 40)] * rounds)

    assert chat(world, [*question, START, 20, 22]) > 0.9


def test_a_conversation_that_has_ended_gives_way_to_shorter_ones_that_go_on():
    world = recurrent(9, step_tokens=4096)
    for first in range(7):
        world.run(text(100 + first, 1500))
    histories, shares = [[START, *text(200 + n, 400)] for n in range(4)], []

    for _ in range(12):
        shares = [chat(world, history, 2) for history in histories]

    assert min(shares) > 0.9


@pytest.mark.parametrize(
    ("change", "evicted"),
    [(None, 40), ("pages gone", 64), ("minor", 64), ("minor, then used", 40), ("minor twin", 40)],
)
def test_the_snapshot_that_is_worth_least_is_evicted(change, evicted):
    pool, tokens = StatePool(3), text(100, 64)
    pages = {length: [Page(0, tokens=(1,)), Page(1, tokens=(2,))] for length in (40, 64)}

    def keep(length, is_minor=False):
        (state := pool.take(length)).is_minor = is_minor
        pool.record(state, pages[length], "", tokens)
        pool.release(state)
        return state

    keep(40)
    longer = keep(64, change in ("minor", "minor, then used"))
    if change == "pages gone":
        pages[64][1].tokens = ()
    elif change == "minor, then used":
        pool.resume(longer), pool.release(longer)
    elif change == "minor twin":
        keep(64, is_minor=True)

    pool.take(0), pool.take(0)

    assert [n for n in pages if not pool.latest(pages[n], "", tokens, n)] == [evicted]


def test_using_a_snapshot_keeps_those_before_it_young_too():
    pool = StatePool(3)
    states = [pool.take(length) for length in (10, 30, 11)]
    states[1].previous = states[0]
    for state, salt in zip(states, "aab", strict=True):
        pool.record(state, [], salt, text(100, 30))
        pool.release(state)

    pool.resume(states[1])

    assert pool.take(0).index == states[2].index


def test_a_request_that_ends_on_an_interval_is_kept_as_well_as_any():
    world = recurrent(6)
    ended = world.run(text(100, 100), 413)  # whose last state is also its first waypoint

    for first in (2000, 3000, 4000, 5000):
        world.run(text(first, 60))

    assert world.run([*ended.token_ids, 5]).cached == 512


def drafting(world, guesses):
    sequence = world.add([1, 2], 60)
    world.step()
    sequence.drafter = SimpleNamespace(
        draft=lambda _: Draft(guesses.pop(), [1] * 3) if guesses else Draft()
    )
    return sequence


@pytest.mark.parametrize(("guess", "next_size"), [([0, 1, 2], 1), ([5, 5, 5], 1), ([0, 1, 5], 3)])
def test_only_the_right_part_of_a_partly_right_draft_is_run_again(guess, next_size):
    world = recurrent()
    sequence = drafting(world, [guess])
    assert world.step() == [4]
    sequence.drafter = None

    assert world.step() == [next_size]


def test_a_stream_that_is_catching_up_still_paces_prompts_and_drafts():
    world = recurrent()
    drafting(world, [[0, 5, 5], [0, 1, 5]])

    assert [world.step(), world.step()] == [[4], [3 + 3]]
    world.add(text(100, 600))
    assert world.step(tokens_per_s=1) == [2, COSTS.least_chunk]


def test_the_second_turn_is_cached_though_the_template_rewrites_the_answer(
    services, tiny_model, tmp_path
):
    """As Qwen3.5's does, this one opens the answer with a thought that the history lacks."""
    template = tmp_path / "template.jinja"
    template.write_text(
        "{% for m in messages %}<|role|>{{ m.role }}\n{{ m.content }}<|end_of_text|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|role|>assistant\n<think>\n{% endif %}"
    )
    path = tiny_model("qwen35moe", max_position_embeddings=8192).gguf
    server, _ = services.serve(path, "--threads", 1, "--device", "cpu", "--chat-template", template)
    messages = [{"role": "user", "content": " ".join(map(str, range(1000, 1830)))}]

    def ask(**options):
        body = {"messages": messages, "max_tokens": 20, "seed": 1, "logprobs": True} | options
        return httpx.post(f"{server.address}/v1/chat/completions", json=body, timeout=60).json()

    first = ask()["usage"]["prompt_tokens"]
    messages += [{"role": "assistant", "content": "the cat"}, {"role": "user", "content": "and?"}]
    second, cold = ask(), ask(cache_salt="cold")

    assert 3900 < first < 4096  # so the last interval would give under 90%
    assert first - 20 < second["usage"]["prompt_tokens_details"]["cached_tokens"] < first
    assert second["choices"] == cold["choices"]


@pytest.mark.full
def test_a_step_that_loses_its_only_node_is_run_again_from_the_same_state(services, tiny_model):
    path, options = tiny_model("qwen35moe").gguf, {"max_tokens": 900, "top_logprobs": 0, "seed": 1}
    node = services.expert(path, "--threads", 1)
    service = services.attention(
        path, [node], "--device", "cpu", "--threads", 1, "--metrics-listen", ":0"
    )

    with InferenceClient(service.address) as client:
        expected, tokens = complete(client, [5, 6], **options).tokens, []
        with closing(client.generate([5, 6], ignore_eos=True, **options)) as responses:
            for count, response in enumerate(responses):
                tokens += response.tokens
                if count == 2:
                    node.process.send_signal(signal.SIGKILL)
                    node.process.wait()
                    assert service.metrics()["moesplit_requests"]
                    services.expert(path, "--threads", 1, listen=node.address)

    assert tokens == expected
