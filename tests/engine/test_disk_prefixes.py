"""Pages and snapshots on disk: what comes back, and what must not."""

import errno
import stat
import threading

import pytest

from attention_service.scheduling.disk_threads import DiskThreads
from moesplit import InferenceClient
from moesplit.host import disk_cache
from moesplit.host.disk_cache import DiskCache
from tests.support.cache_model import World
from tests.support.generating import complete
from tests.support.marks import long

PROMPT = list(range(100, 1100))
KINDS = {"plain": {}, "windows": {"window": 100, "window_pages": 30}, "states": {"states": 12}}


@pytest.fixture
def start(tmp_path):
    """Each call is a restart."""
    worlds = []

    def start(size=None, **options):
        for world in worlds:
            world.disk.close()
        worlds[:] = [World(disk=DiskThreads(DiskCache(tmp_path, size)), **{"pages": 50} | options)]
        return worlds[0]

    yield start
    worlds[0].disk.close()


def run(world, prompt, wanted=1, **options):
    """With a disk that keeps up."""
    sequence = world.add(prompt, wanted, **options)
    while world.step(tokens_per_s=1000):
        world.await_disk()
    return sequence


@pytest.mark.parametrize(("kind", "cached"), [("plain", 1088), ("windows", 1088), ("states", 1099)])
def test_a_conversation_goes_on_after_a_restart(kind, cached, start):
    first = run(start(**KINDS[kind]), PROMPT, 100)

    world = start(**KINDS[kind])

    assert run(world, [*first.token_ids, 5]).cached == cached
    assert world.computed == 1101 - cached
    assert run(start(**KINDS[kind]), PROMPT).cached >= 992


@pytest.mark.parametrize("kind", KINDS)
def test_what_memory_has_evicted_comes_back(kind, start):
    world = start(**KINDS[kind])
    run(world, PROMPT)
    run(world, range(5000, 6300))
    read_before = world.disk.read_bytes

    assert run(world, PROMPT).cached >= 992
    assert world.disk.read_bytes > read_before


def test_other_weights_and_another_salt_find_nothing(start):
    run(start(), PROMPT, salt="one")

    assert run(start(weights=b"other"), PROMPT, salt="one").cached == 0
    assert run(start(), PROMPT, salt="two").cached == 0
    assert run(start(), PROMPT, salt="one").cached == 992


@pytest.mark.parametrize("harm", ["flipped", "cut", "empty", "another's", "version", "gone"])
def test_a_bad_entry_is_a_miss_from_there_on_and_is_written_again(harm, start, tmp_path):
    run(start(), PROMPT)
    world = start()
    paths = sorted(tmp_path.iterdir(), key=lambda path: -path.stat().st_mtime_ns)
    data = paths[10].read_bytes()
    paths[10].unlink()
    harmed = {
        "flipped": data[:99] + bytes([data[99] ^ 1]) + data[100:],
        "cut": data[:-1],
        "empty": b"",
        "another's": paths[11].read_bytes(),
        "version": data[:8] + b"\2" + data[9:],
    }
    if harm in harmed:
        paths[10].write_bytes(harmed[harm])

    assert run(world, PROMPT).cached == 320
    assert world.disk.failures == 1
    assert run(start(), PROMPT).cached == 992


def test_a_small_cache_keeps_the_start_of_the_latest_prompt(start, tmp_path):
    world = start(size=20 * 4096)
    run(world, range(5000, 6000))
    run(world, PROMPT)

    assert len(list(tmp_path.iterdir())) <= 20
    assert run(start(size=20 * 4096), PROMPT).cached >= 14 * 32


def test_a_full_disk_costs_one_warning(start, monkeypatch, caplog, tmp_path):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(disk_cache, "_header", full)
    world = start()

    run(world, PROMPT, 100)

    assert run(world, PROMPT).cached == 999
    assert caplog.text.count("No space left") == 1
    assert not list(tmp_path.iterdir())


def test_a_disk_that_is_slower_than_computing_is_left_alone_and_tried_again(start):
    run(start(), PROMPT)
    world = start()
    run(world, range(5000, 6000))
    world.disk.bytes_per_s = 1000

    assert run(world, PROMPT).cached == 0
    assert world.disk.bytes_per_s > 1000


def test_others_run_while_the_disk_hangs_and_a_cancelled_restore_writes_nothing(start):
    run(start(), PROMPT)
    world = start()
    cache = world.disk.cache
    read = cache.read
    gate = threading.Event()
    cache.read = lambda *arguments: gate.wait() and read(*arguments)
    stuck = world.add(PROMPT)
    world.add([1, 2, 3], 5)

    assert [world.step() for _ in range(5)] == [[3], [1], [1], [1], [1]]
    world.remove(stuck)
    other = world.run(range(5000, 6000))
    gate.set()
    world.await_disk()

    assert world.run(other.token_ids).cached == 1000  # which also reads every slot


def test_a_page_that_is_reused_before_it_is_written_is_left_out(start):
    world = start()
    gate = threading.Event()
    world.disk._writes.put(gate.wait)
    world.run(PROMPT)
    world.run(range(5000, 6500))
    gate.set()

    assert run(start(), PROMPT).cached == 3 * 32


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("qwen35moe", ["--kv-type", "q8"]),
        long("gemma4", ["--kv-tokens", 4096, "--chunk-tokens", 64]),
        long("glm-5.2", []),
        long("qwen35moe", ["--backend", "torch", "--kv-type", "q8"]),
        long("gemma4", ["--backend", "torch", "--kv-tokens", 4096, "--chunk-tokens", 64]),
    ],
)
def test_a_restart_gives_the_same_answer_from_disk(family, flags, tiny_model, services, tmp_path):
    path = tiny_model(family).gguf
    node = services.expert(path, "--threads", 1)
    prompt = [7 * at % 200 for at in range(300)]

    def answer(model=path, *more):
        common = "--device", "cpu", "--threads", 1, "--cache-dir", tmp_path
        service = services.attention(model, [node], *common, *flags, *more)
        with InferenceClient(service.address) as client:
            completion = complete(client, prompt, max_tokens=20)
        service.process.terminate()
        assert service.process.wait() == 0
        return completion

    cold = answer()
    restored = answer()

    assert restored.usage.cached_tokens >= 288
    assert restored.ids == cold.ids
    assert restored.logprobs == pytest.approx(cold.logprobs, abs=0.02 * ("torch" in flags), rel=0)
    assert {stat.S_IMODE(each.stat().st_mode) for each in tmp_path.rglob("*")} == {0o700, 0o600}
    if flags == ["--kv-type", "q8"]:
        assert answer(path, "--kv-type", "f16").usage.cached_tokens == 0
        assert answer(path, "--wire", "compact").usage.cached_tokens == 0


@pytest.mark.full
def test_other_weights_here_or_on_the_nodes_find_nothing(tiny_model, services, tmp_path):
    def cached(own, on_node):
        node = services.expert(on_node.gguf, "--threads", 1)
        service = services.attention(own.gguf, [node], "--device", "cpu", "--cache-dir", tmp_path)
        with InferenceClient(service.address) as client:
            usage = complete(client, list(range(100)), max_tokens=1).usage
        service.process.terminate()
        service.process.wait()
        return usage.cached_tokens

    exact, rounded = tiny_model(), tiny_model(kind="Q8_0")
    pairs = (exact, exact), (exact, rounded), (rounded, exact), (exact, exact)

    assert [cached(*pair) for pair in pairs] == [0, 0, 0, 96]
