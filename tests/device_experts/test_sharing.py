"""A node's memory in another's hands: what is offered, to whom, and what a change does to it."""

import logging
import mmap
import os
from contextlib import closing

import numpy as np
import pytest
import torch

from attention_service.backends.device_experts import local_nodes
from attention_service.backends.device_experts.streams import PinningRefused
from expert_service import sharing
from moesplit.net import memory_sharing
from moesplit.net.address import Address
from moesplit.v1 import experts_pb2 as pb
from tests.support.device_experts.late import LateDevice
from tests.support.device_experts.parts import SharingNode, attach, write_experts
from tests.support.device_experts.steps import Served


@pytest.fixture
def node(file):
    with closing(SharingNode(file)) as node:
        yield node


def shares(served):
    status = served.experts.status()
    return status.shared, status.pinned


def test_the_memory_cannot_be_written_or_cut_short(node):
    descriptor = memory_sharing.request(node.description.sharing)

    with pytest.raises(PermissionError):
        mmap.mmap(descriptor, 4096, prot=mmap.PROT_WRITE)
    with pytest.raises(OSError, match="Invalid argument"):
        os.ftruncate(descriptor, 0)
    os.close(descriptor)


def test_nobody_gets_it_without_the_key(node):
    offer = pb.Sharing(path=node.description.sharing.path, key=bytes(16))

    with pytest.raises(ConnectionError, match="no memory"):
        memory_sharing.request(offer)


def test_evicted_experts_give_their_memory_back(node):
    descriptor = memory_sharing.request(node.description.sharing)
    node.share()
    before = os.fstat(descriptor).st_blocks

    for expert in range(6):
        node.layers[0].evict(expert)

    assert 512 * (before - os.fstat(descriptor).st_blocks) == 6 * node.layers[0].nbytes(0, 0, 1)
    os.close(descriptor)


def test_a_node_that_takes_another_strip_withdraws_and_frees_the_last(file, node):
    served = Served(file, 0, "always")
    attach(served.experts, served.nodes, node)
    descriptor = memory_sharing.request(node.description.sharing)
    table_bytes = len(node.layers) * 4096 * 24
    assert 512 * os.fstat(descriptor).st_blocks > table_bytes

    for layer in node.layers:
        layer.reset(0, 2)

    assert shares(served) == (0, 0)
    assert 512 * os.fstat(descriptor).st_blocks <= table_bytes
    os.close(descriptor)
    node.load_all()
    served.experts.sources.file.read = None  # it must not be read
    served.steps.run(40)
    assert shares(served)[0] == 1


def test_the_node_computes_the_same_bits_from_shared_memory(file, node, rng):
    hidden = rng.standard_normal((4, 32), np.float32)
    ids = np.arange(8, dtype=np.int32).reshape(4, 2)

    def sums():
        out = np.empty_like(hidden)
        node.store.native.run(out, 1, 2, ids, np.ones((4, 2), np.float32), hidden, 1, 1, 0, 1)
        return out

    before = sums()
    os.close(memory_sharing.request(node.description.sharing))
    node.share()

    assert np.array_equal(sums(), before)
    assert node.store.native.experts_from_file == 0


@pytest.mark.parametrize("pins", [False, True])
@pytest.mark.parametrize("strips", [1, 2, 3, 5])
@pytest.mark.parametrize(("kind", "width"), [("F16", 110), ("Q5_1", 128), ("Q4_K", 768)])
def test_strips_of_any_width_make_up_the_files_experts(kind, width, strips, pins, tmp_path):
    """With more strips than a width has blocks, some are empty."""
    file = write_experts(tmp_path / "model.gguf", [["Q8_0", "Q4_0", kind]], 96, width, experts=4)
    served = Served(file, 0, "always")
    nodes = [SharingNode(file, (strip, strips)) for strip in range(strips)]
    for node in nodes:
        attach(served.experts, served.nodes, node, pins)
    served.experts.sources.file.read = None  # it must not be read
    served.steps.change_topic(strength=0)

    served.steps.run(40)

    for node in nodes:
        node.close()
    assert shares(served) == (1, pins)
    assert served.nodes.sent == []


def test_an_expert_with_a_strip_missing_comes_from_the_file(file):
    served = Served(file, 0, "always")
    with closing(SharingNode(file, (0, 2))) as one, closing(SharingNode(file, (0, 2))) as same:
        attach(served.experts, served.nodes, one)
        assert shares(served) == (0, 0)
        attach(served.experts, served.nodes, same)

        served.steps.run(40)

    assert served.nodes.sent == []


def test_a_moved_expert_counts_as_pinned_only_once_it_is_pinned_again(file, node):
    served = Served(file, 0.25, "always")
    attach(served.experts, served.nodes, node)

    node.layers[0].evict(0)  # the last takes its place

    assert shares(served) == (31 / 32, 30 / 32)
    for _ in range(2):
        served.experts.sources.nodes.pin()
    assert shares(served) == (31 / 32, 31 / 32)


def test_a_step_whose_expert_moves_during_its_copy_runs_again(file, node, caplog):
    served = Served(file, 0, "always")
    attach(served.experts, served.nodes, node)
    served.steps.change_topic(strength=0)

    served.steps.run(100, between_layers=lambda: node.layers[0].evict(0))

    assert served.steps.passes == 2
    assert "runs again without streaming" in caplog.text


def refuse(device, memory):
    raise PinningRefused("operation not supported")


@pytest.mark.parametrize(
    ("method", "fault", "cause"),
    [
        ("pin", refuse, "operation not supported"),
        ("read_pinned", lambda _, source: torch.zeros_like(source), "came out wrong"),
    ],
)
def test_memory_that_cannot_be_pinned_goes_through_a_buffer(
    file, node, method, fault, cause, caplog
):
    served = Served(file, 0.25, "always")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LateDevice, method, fault)
        attach(served.experts, served.nodes, node)
    served.experts.sources.nodes.pin()

    served.steps.run(100)

    assert shares(served) == (1, 0)
    assert caplog.text.count(cause) == 1
    assert "takes CPU time" in caplog.text


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda said: said.ClearField("sharing"), "it offers none"),
        (lambda said: setattr(said.sharing, "version", 2), "version 2"),
        (lambda said: setattr(said.sharing, "path", said.sharing.path + "x"), "another host"),
        (lambda said: setattr(said.layers[1].down, "head_hash", b"1"), "another quantisation"),
        (lambda said: said.sharing.region_offsets.pop(), "shares no memory"),
    ],
)
def test_without_a_nodes_memory_the_file_serves_and_the_log_says_what_it_costs(
    file, node, change, cause, caplog
):
    served = Served(file, 0.25, "always")
    change(node.description)

    for _ in range(2):
        served.experts.sources.nodes.follow([node.description])
    served.steps.run(100)

    [warning] = [each.message for each in caplog.records if each.levelno == logging.WARNING]
    assert cause in warning
    assert "CPU time" in warning
    assert shares(served) == (0, 0)
    assert served.experts.status().streamed_bytes > 0


def test_a_node_that_cannot_listen_offers_nothing_and_goes_on(node, tmp_path, caplog):
    (tmp_path / "taken").touch()
    path = sharing.socket_path(Address("0.0.0.0", 50052), str(tmp_path / "taken"))

    with sharing.offering(path, node.layers, lambda _: None) as offer:
        assert offer is None

    assert "will have to read experts from the file" in caplog.text


def test_a_node_that_was_too_busy_to_share_is_asked_again(file, node, monkeypatch, caplog):
    served = Served(file, 0.25, "always")
    monkeypatch.setattr(local_nodes, "RETRY_S", 0)

    def time_out(_):
        raise TimeoutError("timed out")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory_sharing, "request", time_out)
        for _ in range(2):
            served.experts.sources.nodes.follow([node.description])
    attach(served.experts, served.nodes, node)

    assert caplog.text.count("timed out") == 1
    assert shares(served) == (1, 1)
