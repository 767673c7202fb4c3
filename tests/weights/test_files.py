"""Opening GGUF files: their headers, their parts, and those that must be refused."""

import os
import shutil
import struct
from contextlib import suppress
from dataclasses import replace

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from attention_service.batch import Limits
from attention_service.fleet.fleet import Fleet
from attention_service.models import check_model, load_model
from attention_service.text.tokenizer import Tokenizer
from benchmarks.support.rewrite import rewrite
from moesplit import ExpertClient, MoesplitError
from moesplit.hub.resolve import resolve_model
from moesplit.v1.inference_pb2 import Piece
from moesplit.weights.checkpoint import Checkpoint
from tests.support.models.backends import make_backend
from tests.support.models.blocks import ISAS
from tests.support.models.families import EXPERTS, HIDDEN, ONE_OF_EACH
from tests.support.services import run


def test_the_header_reads_as_the_gguf_package_reads_it(tiny_model):
    path = tiny_model(kind="Q8_0").gguf
    theirs, ours = gguf.GGUFReader(path), Checkpoint(path)

    assert ours.metadata == {k: f.contents() for k, f in theirs.fields.items() if k[:5] != "GGUF."}
    assert [(t.name, t.type, t.shape[::-1], t.data.tobytes()) for t in ours.tensors.values()] == [
        (t.name, t.tensor_type.name, tuple(t.shape), t.data.tobytes()) for t in theirs.tensors
    ]


def header(tensors=0, keys=0, rest=b""):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + rest


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (b"\n<!DOCTYPE html>", "web page"),
        (b"GGUF\0\0\0\3" + bytes(16), "version"),
        (header()[:13], "truncated"),
        (header(tensors=2**60), "claims 1152921504606846976 tensors"),
        (header(keys=1, rest=struct.pack("<Q", 2**63)), "truncated or damaged"),
        (header(1, rest=struct.pack("<Q1sIQIQ", 1, b"w", 1, 256, 140, 0)), "tensor type 140"),
    ],
)
def test_a_file_that_is_no_model_is_told_apart(data, message, tmp_path):
    (tmp_path / "x.gguf").write_bytes(data)

    with pytest.raises(MoesplitError, match=f"x.gguf .*{message}"):
        Checkpoint(tmp_path / "x.gguf")


def open_whole(path):
    """All that the attention service does with a file before it loads a matrix."""
    checkpoint = Checkpoint.open_supported(path)
    check_model(checkpoint)
    Tokenizer(checkpoint).encode([Piece(markup="the <s> héllo")], add_bos=True)
    return checkpoint


ONE = ("F32", np.ones(1, np.float32))


@pytest.mark.parametrize(
    ("variant", "metadata", "tensors", "message"),
    [
        ("gemma4", {"gemma4.final_logit_softcapping": -1.0}, {}, "must be positive"),
        ("gemma4", {"gemma4.attention.shared_kv_layers": 1}, {}, "which moesplit lacks"),
        ("gemma4", {}, {"rope_freqs.weight": ("F32", np.zeros(32, np.float32))}, "not positive"),
        ("qwen35moe", {}, {"blk.0.ssm_a": None}, "lacks the tensor blk.0.ssm_a"),
        ("glm-5.2", {}, {"blk.2.indexer.proj.weight": None}, "lacks the tensor blk.2.indexer"),
    ],
)
def test_what_is_wrong_with_a_newer_familys_file_is_named(
    variant, metadata, tensors, message, tiny_model, tmp_path
):
    path = rewrite(tiny_model(variant).gguf, tmp_path / "edited.gguf", metadata, tensors)

    with pytest.raises(MoesplitError, match=message):
        open_whole(path)


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"llama.expert_count": None}, {}, "is a dense model .* another engine"),
        ({"general.architecture": "gemma3"}, {}, "is a dense model"),
        ({"general.architecture": "clip"}, {}, "projector, not a model; name the model's file"),
        ({"general.type": "adapter"}, {}, "is an adapter"),
        ({}, {"blk.0.ffn_gate.0.weight": ONE}, "old Mixtral file.* download a newer"),
        ({}, {"blk.1.attn_norm.scale": ONE}, "'blk.1.attn_norm.scale'.* standard quantisation"),
        ({}, {"blk.3.attn_norm.weight": ONE}, "'blk.3.attn_norm.weight'"),
        ({"llama.attention.temperature_scale": 0.1}, {}, "sets llama.attention.temperature_scale"),
        ({"llama.attention.head_count": [6, 6]}, {}, "no entry for layer 2"),
        ({"llama.rope.dimension_count": 18}, {}, "cannot rotate 18 of 16"),
        ({"tokenizer.ggml.model": "bert"}, {}, "unsupported tokenizer 'bert'"),
    ],
)
def test_a_file_that_cannot_be_served_is_refused_before_loading(
    metadata, tensors, message, tiny_model, tmp_path
):
    path = rewrite(tiny_model("mixtral").gguf, tmp_path / "x.gguf", metadata, tensors)

    with pytest.raises(MoesplitError, match=f"x.gguf .*{message}"):
        open_whole(path)


def fuzz(examples):
    @settings(max_examples=examples)
    @given(
        variant=st.sampled_from(ONE_OF_EACH),
        random=st.randoms(use_true_random=True),
        seed=st.integers(),
    )
    def test(variant, random, seed, tiny_model, tmp_path_factory):
        random.seed(seed)
        path = tmp_path_factory.getbasetemp() / "damaged.gguf"
        data = bytearray(tiny_model(variant, kind="Q4_0").gguf.read_bytes())
        # Most of a header is its vocabulary, so aim at the sizes before it and the shapes after.
        tokens, tensors = data.index(b"tokenizer.ggml.tokens"), data.index(b"token_embd.weight")
        regions = [(0, tokens + 50), (tokens, tensors), (tensors, tensors + 2500)]
        for _ in range(random.randint(1, 2)):
            at = random.randrange(*random.choice(regions))
            data[at] = random.choice([0, 1, 0x7F, 0x80, 0xFF, random.randrange(256)])
        if random.random() < 0.1:
            del data[random.randrange(len(data)) :]
        path.unlink(missing_ok=True)
        path.write_bytes(data)

        with suppress(MoesplitError):
            tensors = open_whole(path).tensors.values()
            assert all(t.offset + t.data.size <= len(data) for t in tensors)

    return test


test_a_damaged_header_is_refused_or_stays_inside_the_file = fuzz(400)
test_many_more_damaged_headers = pytest.mark.full(fuzz(15_000))


@pytest.fixture
def parts(tiny_model, llama, tmp_path):
    """The first has no tensors, and layers straddle the others."""
    options = "--split-max-tensors", 7, "--no-tensor-first-split"
    return llama.split(tiny_model("gpt-oss").gguf, tmp_path / "mes modèles", *options)


def contents(path):
    return {name: tensor.data.tobytes() for name, tensor in open_whole(path).tensors.items()}


def test_a_split_file_opens_from_any_part_its_folder_or_a_link(parts, tiny_model, llama, tmp_path):
    folder = parts[0].parent
    (folder / "mmproj-F16.gguf").write_text("not the model")
    (tmp_path / "current").symlink_to(parts[2])
    (tmp_path / "blobs").mkdir()
    (tmp_path / "clone/Q8_0").mkdir(parents=True)
    for index, part in enumerate(parts):  # as Hugging Face's cache has them
        os.link(part, tmp_path / f"blobs/{index}")
        (tmp_path / "clone/Q8_0" / part.name).symlink_to(tmp_path / f"blobs/{index}")
    merged = llama.merge(parts[0], tmp_path / "merged.gguf")

    for model in (parts[0], parts[-1], folder, tmp_path / "current", tmp_path / "clone", merged):
        assert contents(resolve_model(str(model))) == contents(tiny_model("gpt-oss").gguf)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda parts: parts[2].unlink(), "00003-of-.* is missing; download all"),
        (lambda parts: os.truncate(parts[2], 5000), "00003-of-.* is truncated.* download it again"),
        (
            lambda parts: shutil.copy(parts[1], parts[2]),
            "00003-of-.* says that it is split number 1",
        ),
    ],
)
def test_a_bad_part_is_named(damage, message, parts):
    damage(parts)

    with pytest.raises(MoesplitError, match=message):
        Checkpoint(parts[0])


def test_a_node_needs_only_the_first_part_and_those_with_its_experts(
    parts, tiny_model, services, rng
):
    tensors = Checkpoint(parts[0]).tensors
    needed = {parts[0]} | {t.path for name, t in tensors.items() if name.startswith("blk.1.ffn")}
    for part in set(parts) - needed:
        part.unlink()
    request = 1, rng.standard_normal((2, HIDDEN), np.float32), [[0], [EXPERTS - 1]], [[1.0], [1.0]]

    sums = []
    for path in (parts[0], tiny_model("gpt-oss").gguf):
        with ExpertClient(services.expert(path, "--layers", "1-1").address) as client:
            sums.append(client.exchange(*request))
    refused = run("expert", parts[0], "--layers", "1-2", "--listen", ":0")

    assert len(needed) <= len(parts) / 2
    np.testing.assert_array_equal(*sums)
    assert refused.returncode == 1 and "is missing" in refused.stderr


def test_the_attention_service_reads_no_expert(tiny_model):
    checkpoint = Checkpoint.open_supported(tiny_model("gpt-oss").gguf)
    experts = [name for name in checkpoint.tensors if "_exps" in name]
    checkpoint.tensors |= {name: replace(checkpoint.tensors[name], data=None) for name in experts}

    model = load_model(checkpoint, make_backend(ISAS[0], Limits(1), HIDDEN).ops)
    Fleet(checkpoint, []).close()

    assert len(experts) == 6 * len(model.stack.blocks)
