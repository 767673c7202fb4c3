import hashlib

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from attention_service.fleet.placement import Member, place
from moesplit.weights.checkpoint import Checkpoint
from moesplit.weights.expert_layers import ExpertLayer

LAYERS = dict.fromkeys(range(24), 100)


def member(name, memory=10**9, weight=1.0, layers=LAYERS):
    return Member(name, memory, weight, frozenset(layers))


def counts(placement):
    return (placement.ranks >= 0).sum(axis=2)


def test_placement_is_pinned_so_that_releases_agree():
    members = [member("a:1"), member("b:1", weight=2), member("é", 900), member("d", layers=[4])]

    ranks = place({3: 100, 4: 150}, 8, members, 2).ranks

    assert ["".join(".01"[rank + 1] for rank in row) for row in ranks.reshape(4, -1)] == [
        ".0.1..100..1.10.",
        "0110010..110.0.0",
        "1.0.10.1....0.1.",
        "........100.1..1",
    ]
    large = place(
        dict.fromkeys(range(58), 7),
        256,
        [member(f"node-{i}", 9000, 1 + i % 3, range(58)) for i in range(16)],
        2,
    )
    assert hashlib.sha256(large.ranks.tobytes()).hexdigest()[:16] == "f0b60733b09ce784"


def test_the_hashes_of_a_description_are_pinned(tmp_path):
    values = (np.arange(2 * 32 * 32, dtype=np.float32) / 8).reshape(2, 32, 32)
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    for key, size in {"block_count": 1, "expert_count": 2, "embedding_length": 32}.items():
        writer.add_uint32(f"llama.{key}", size)
    writer.add_tensor("blk.0.ffn_gate_inp.weight", values[0, :2].astype(np.float16))
    for role in ("gate", "up", "down"):
        writer.add_tensor(f"blk.0.ffn_{role}_exps.weight", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    layer = ExpertLayer.find(Checkpoint(tmp_path / "m.gguf"), 0).describe()

    assert layer.router_hash == hashlib.sha256(values[0, :2].tobytes()).digest()  # as f32
    assert layer.up.head_hash == hashlib.sha256(values.tobytes()[:4096]).digest()
    assert hashlib.sha256(layer.SerializeToString()).hexdigest()[:16] == "aa8ab9ab37920c15"


@pytest.mark.parametrize("experts", [16, 32, 128, 256])
@pytest.mark.parametrize("newcomer", ["a", "c", "e", "node-7:50052"])
def test_a_fourth_node_moves_at_most_35_percent(experts, newcomer):
    three = [member(name) for name in "bdf"]

    before, after = (
        place(LAYERS, experts, m, 1).ranks.argmax(axis=0)
        for m in (three, [*three, member(newcomer)])
    )

    assert 0.25 <= np.mean(before != after) <= 0.35


def test_each_layer_is_divided_by_weight_as_far_as_memory_goes():
    members = [member("a", weight=1), member("b", weight=3), member("c", 24 * 100 * 8, weight=9)]

    placement = place(LAYERS, 32, members, 1)

    assert counts(placement).T.tolist() == [[6, 18, 8]] * 24 and not placement.missing_bytes


def test_a_fleet_that_just_fits_misses_nothing_and_one_that_does_not_misses_evenly():
    assert not place(LAYERS, 8, [member(name, 6400) for name in "abc"], 1).missing_bytes

    short = place(LAYERS, 8, [member(name, 6400) for name in "ab"], 2)

    assert short.missing_bytes == 6400 and set(counts(short).sum(axis=0)) == {5, 6}
    assert short.ranks.max() == 0  # no second copy while a first is missing


def test_layers_that_only_one_node_has_get_its_memory_first():
    members = [member("all", 12 * 800), member("some", 12 * 800, layers=range(12))]

    assert not place(LAYERS, 8, members, 1).missing_bytes


members = st.lists(
    st.tuples(
        st.integers(0, 9000),
        st.sampled_from([0.5, 1, 3]),
        st.sets(st.integers(0, 3), min_size=1) | st.just(range(4)),
    ),
    max_size=6,
)


@given(members, st.integers(1, 3), st.integers(1, 17), st.randoms())
def test_budgets_layers_and_copies_hold_whatever_the_order(specs, replicas, experts, random):
    sizes, members = (
        {0: 100, 1: 130, 2: 100, 3: 70},
        [member(f"n{i}", *s) for i, s in enumerate(specs)],
    )
    order = random.sample(range(len(members)), len(members))

    placement = place(sizes, experts, members, replicas)

    assert (
        place(sizes, experts, [members[i] for i in order], replicas).ranks == placement.ranks[order]
    ).all()
    for each, held in zip(members, counts(placement), strict=True):
        assert held @ list(sizes.values()) <= each.memory_bytes
        assert set(np.flatnonzero(held)) <= each.layers
    copies = [(placement.ranks == rank).sum(axis=0) for rank in range(replicas)]
    assert np.max(copies) <= 1 and (np.diff(copies, axis=0) <= 0).all()
    assert placement.missing_bytes == (1 - copies[0]).sum(axis=1) @ list(sizes.values())


@given(
    st.lists(st.sampled_from([0.1, 1, 7]), min_size=1, max_size=6),
    st.integers(1, 3),
    st.integers(1, 17),
)
def test_with_room_every_expert_has_all_its_copies(weights, replicas, experts):
    placement = place(
        LAYERS, experts, [member(f"n{i}", weight=w) for i, w in enumerate(weights)], replicas
    )

    assert ((placement.ranks >= 0).sum(axis=0) == min(replicas, len(weights))).all()
