"""One party's requests do not keep another's waiting."""

from types import SimpleNamespace

import pytest

from moesplit import Overloaded
from tests.support.cache_model import World
from tests.support.engines import local_engine
from tests.support.generating import request_for


def add(world, count, tenant="", request=None, prompt=range(5), wanted=50):
    sequences = [
        world.add([1000 * number + each for each in prompt], wanted) for number in range(count)
    ]
    for sequence in sequences:
        sequence.tenant = tenant
        sequence.request = request
    return sequences


def running(sequences):
    return sum(bool(sequence.pages) for sequence in sequences)


@pytest.mark.parametrize("tenants", [("ann", "ann", "bo"), ("", "", "")])
def test_a_newcomer_starts_in_the_next_step_although_every_place_is_taken(tenants):
    world = World(sequences=8)
    greedy = add(world, 4, tenants[0], request=1) + add(world, 4, tenants[1], request=2)
    world.step()
    world.step()
    assert running(greedy) == 8
    newcomer = add(world, 1, tenants[2], request=3)

    world.step()

    assert (running(greedy), running(newcomer)) == (7, 1)
    world.finish()
    assert world.scheduler.preemptions == 1


def test_two_busy_tenants_get_half_each_and_then_displace_nothing():
    world = World(sequences=8)
    first = add(world, 20, "ann")
    world.step()
    second = add(world, 20, "bo")

    world.step()

    assert (running(first), running(second)) == (4, 4)
    world.finish()
    assert world.scheduler.preemptions == 4


def test_a_tenant_gives_up_pages_for_one_that_has_none():
    world = World(pages=12)
    first = add(world, 3, "ann", prompt=range(100), wanted=20)
    world.step()
    second = add(world, 1, "bo", prompt=range(200, 300))

    world.step()

    assert (running(first), running(second)) == (2, 1)
    world.finish()


def test_a_tenant_cannot_take_the_last_places_in_the_queue(tiny):
    def waiting(tenant):
        return SimpleNamespace(choices=128, request=request_for([1], tenant=tenant))

    with local_engine(tiny.gguf) as (engine, _):
        for _ in range(7):
            engine.reserve(waiting("ann"))

        with pytest.raises(Overloaded, match="kept for others"):
            engine.reserve(waiting("ann"))
        engine.reserve(waiting("bo"))
