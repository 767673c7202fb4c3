"""Layers with a window keep only the pages that are still seen, or are worth keeping."""

import pytest

from attention_service.memory.footprint import ModelFootprint
from moesplit import InferenceClient
from tests.support.cache_model import World
from tests.support.generating import complete
from tests.support.marks import long
from tests.support.models.backends import PAGE

START = 9  # a control token


def windowed(window_pages=30, **options):
    return World(pages=600, window=100, window_pages=window_pages, **options)


def text(first, length):
    return list(range(first, first + length))


def test_a_long_sequence_holds_one_window_between_steps():
    world = windowed()
    sequence = world.add(text(100, 3000), 200)
    held = []

    while world.step(meanwhile=lambda: held.append(world.windows.used)):
        pass

    assert len(sequence.token_ids) == 3200
    assert max(held) <= (100 + 200) // PAGE + 3
    assert held[-2] == 5


@pytest.mark.full
def test_a_second_turn_is_served_after_a_long_answer_and_after_another_prompt():
    world = windowed()
    first = world.run(text(100, 1000), 1500)
    world.run(text(5000, 3000))

    assert world.run([*first.token_ids, 5, 6]).cached == 2499
    assert world.run([*first.token_ids[:1000], 5, 6]).cached == 1000  # its answer is rewritten


def test_a_last_message_that_is_rewritten_costs_only_itself():
    world = windowed()
    history = [START, *text(100, 1000)]
    world.run([*history, START, *text(2000, 2000)], controls={START})

    assert world.run([*history, START, 5, 6], controls={START}).cached == len(history) + 1


def test_a_place_where_requests_part_is_kept_from_the_second_on():
    world = windowed()
    prompts = [[*text(100, 1000), *text(2000 * number, 1500)] for number in (1, 2, 3)]

    assert [world.run(prompt).cached for prompt in prompts] == [0, 0, 1000]


def test_requests_wait_for_window_pages_and_short_ones_need_few():
    world = windowed(sequences=64)
    for number in range(12):
        world.add([number], 300)

    world.step()
    at_first = world.scheduler.running
    world.finish()

    assert at_first == (30 - 7) // 2
    assert world.scheduler.preemptions > 0


def test_gemma_needs_under_a_quarter_at_128000_tokens():
    footprint = ModelFootprint()
    for _ in range(5):
        footprint.new_cache(2, 512)
    for _ in range(25):
        footprint.new_cache(8, 256, 1024)
    whole = 128_000 * 2 * 2 * (5 * 2 * 512 + 25 * 8 * 256)

    assert footprint.cache_bytes(4000, 2048, "f16") < whole / 5
    assert footprint.cache_bytes(4000, 8192, "f16") < whole / 4
    assert footprint.cache_bytes(100, 2048, "f16") == whole / 40  # too few to gain by it


@pytest.mark.parametrize(
    ("family", "backend"),
    [("gemma4", "native"), long("gpt-oss-whole-bounds", "native"), long("gemma4", "torch")],
)
def test_answers_are_those_with_all_pages_kept(family, backend, tiny_model, services):
    path = tiny_model(family).gguf
    node = services.expert(path, "--threads", 1)
    flags = "--device", "cpu", "--backend", backend, "--threads", 1, "--chunk-tokens", 64
    few, whole = (
        services.attention(path, [node], *flags, "--metrics-listen", ":0", "--kv-tokens", tokens)
        for tokens in (2048, 512)
    )
    turns = {}
    for service in few, whole:
        with InferenceClient(service.address) as client:
            prompt = [7 * at % 200 for at in range(300)]
            first = complete(client, prompt, max_tokens=70)
            complete(client, [at % 99 for at in range(90)], max_tokens=1)
            turns[service is few] = first, complete(client, [*prompt, *first.ids, 5], max_tokens=40)

    assert few.metrics()["moesplit_window_pages"] == 2 + 4 * 4 + 4
    assert "moesplit_window_pages" not in whole.metrics()
    assert turns[True][1].usage.cached_tokens == 369
    for actual, expected in zip(turns[True], turns[False], strict=True):
        assert actual.tokens == expected.tokens
