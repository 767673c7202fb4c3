"""GGUF headers, and conversion."""

import json
import shutil
import signal
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from moesplit import MoesplitError
from moesplit.checkpoint import Checkpoint
from moesplit.conversion.writer import convert
from moesplit.gguf_header import BadHeader, parse_header
from moesplit.sources import resolve_model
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


@given(
    changes=st.lists(st.tuples(st.integers(0, 9000), st.integers(0, 255)), min_size=1, max_size=4),
    cut=st.integers(0, 100_000),
)
def test_a_damaged_header_is_refused_or_stays_inside_the_file(changes, cut, tiny):
    data = bytearray(tiny.gguf.read_bytes())
    for position, byte in changes:
        data[position] = byte
    del data[len(data) - cut :]

    with suppress(BadHeader):
        assert all(t.offset + t.nbytes <= len(data) for t in parse_header(bytes(data)).tensors)


def test_a_split_file_opens_from_any_part(tmp_path):
    writer = gguf.GGUFWriter(
        tmp_path / "m.gguf", "granitemoe", split_max_tensors=1, small_first_shard=True
    )
    for index in range(2):
        writer.add_tensor(f"t{index}", np.full(8, index, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    for path in (tmp_path / "m-00003-of-00003.gguf", resolve_model(str(tmp_path))):
        assert {n: t.floats()[0] for n, t in Checkpoint(path).tensors.items()} == {"t0": 0, "t1": 1}
    (tmp_path / "m-00002-of-00003.gguf").unlink()
    with pytest.raises(MoesplitError, match=r"cannot read .*m-00002-of-00003"):
        Checkpoint(path)


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny.folder, tmp_path / "my model")


def test_convert_writes_the_type_asked_for_and_overwrites_nothing(folder, tmp_path):
    out = tmp_path / "out.gguf"

    first = run("convert", folder, out, "--type", "bf16")
    second = run("convert", folder, out)

    assert (first.returncode, second.returncode) == (0, 1)
    assert "exists already" in second.stderr
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(out).tensors}
    assert types["blk.0.ffn_up_exps.weight"] == "BF16"
    assert types["blk.0.ffn_gate_inp.weight"] == types["output_norm.weight"] == "F32"


def test_a_checkpoint_is_converted_once_however_many_ask(folder, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("MOESPLIT_CACHE", str(tmp_path / "cache"))
    caplog.set_level("INFO")

    with ThreadPoolExecutor(3) as pool:
        [path] = set(pool.map(resolve_model, [str(folder)] * 3))

    assert caplog.text.count("converting my model to Q8_0") == 1
    assert Checkpoint(path).tensors["blk.0.attn_q.weight"].type == "Q8_0"
    (folder / "config.json").write_text((folder / "config.json").read_text() + "\n")
    assert resolve_model(str(folder)).exists() and not path.exists()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_conversion_leaves_no_file(stop, folder, tmp_path):
    if stop == signal.SIGKILL and sys.platform != "linux":
        pytest.skip("needs files without a name")
    out = tmp_path / "out"
    out.mkdir()
    program = f"""
import os, sys, gguf
from moesplit.cli import main
write = gguf.GGUFWriter.write_tensor_data
gguf.GGUFWriter.write_tensor_data = lambda *a: (write(*a), os.kill(os.getpid(), {stop.value}))
sys.exit(main())
"""

    result = subprocess.run([sys.executable, "-c", program, "convert", folder, out / "m.gguf"])

    assert result.returncode == (130 if stop == signal.SIGINT else -stop)
    assert not list(out.iterdir())


def edit_config(**changes):
    def edit(folder):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return edit


def add_bias(folder):
    path = folder / "model.safetensors"
    save_file(load_file(path) | {"lm_head.bias": np.ones(3, np.float32)}, path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edit_config(model_type="llama"), "unsupported architecture 'llama'"),
        (edit_config(hidden_size=None), "type int for 'hidden_size'"),
        (edit_config(num_local_experts=9), "config.json implies"),
        (edit_config(rope_parameters={"rope_type": "yarn"}), "'yarn' RoPE scaling"),
        (add_bias, "tensor 'lm_head.bias'"),
        (lambda folder: (folder / "config.json").write_text("{"), "not valid JSON"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "cannot read .*tokenizer.json"),
        (
            lambda folder: (folder / "model.safetensors").write_bytes(bytes(99)),
            "truncated or damaged",
        ),
    ],
)
def test_a_checkpoint_that_cannot_be_converted_says_why(damage, message, folder, tmp_path):
    damage(folder)

    with pytest.raises(MoesplitError, match=message):
        convert(folder, tmp_path / "out.gguf", "Q8_0", "x")

    assert [path.name for path in tmp_path.iterdir()] == ["my model"]
