"""llama.cpp as a reference: its library, and its tools for GGUF files."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

from moesplit.weights.checkpoint import Checkpoint

PEER_PYTHON = Path(sys.prefix) / "peer/bin/python"  # it has llama-cpp-python


def find_prefix():
    """Where `make` installed it, or else where the one on PATH lives."""
    search = os.pathsep.join([f"{sys.prefix}/llama.cpp/bin", os.environ["PATH"]])
    tool = shutil.which("llama-quantize", path=search)
    prefix = tool and Path(tool).resolve().parents[1]
    return prefix if prefix and (prefix / "include/llama.h").exists() else None


def _run(*command, input=None):
    variables = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(list(map(str, command)), input=input, capture_output=True, env=variables)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return done.stdout


def _logits(command, path, ids, prefill):
    out = _run(*command, path, prefill, input=np.int32(ids).tobytes())
    return np.frombuffer(out, np.float32).reshape(len(ids), -1)


class NewerLlama:
    """The llama.cpp inside llama-cpp-python, for what conda-forge's lacks."""

    def logits(self, path, ids, prefill):
        command = [PEER_PYTHON, Path(__file__).with_name("newer_llama.py")]
        is_dense_without = Checkpoint(path).architecture == "minimax-m3"
        return _logits(command + ["--flash"] * is_dense_without, path, ids, prefill)

    def embeddings(self, path, image, columns):
        script = Path(__file__).with_name("newer_llama_images.py")
        out = _run(PEER_PYTHON, script, path, *image.size, columns, input=image.tobytes())
        return np.frombuffer(out, np.float32).reshape(-1, columns)

    def block_logits(self, path, ids):
        return _logits(
            [PEER_PYTHON, Path(__file__).with_name("newer_llama_block.py")], path, ids, 0
        )


class Llama:
    def __init__(self, prefix, folder):
        self._prefix, self._program = prefix, folder / "llama_reference"
        _run(
            *(os.environ.get("CXX", "c++"), "-std=c++17", "-o", self._program),
            Path(__file__).parents[2] / "native/llama_reference.cpp",
            *(f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lllama"),
        )

    def logits(self, path, ids, prefill):
        return _logits([self._program, "logits"], path, ids, prefill)

    def tokens(self, path, texts):
        out = _run(self._program, "tokens", path, input="".join(f"{t}\0" for t in texts).encode())
        return [list(map(int, line.split())) for line in out.splitlines()]

    def quantize(self, path, target, kind):
        _run(self._prefix / "bin/llama-quantize", path, target, kind, 1)
        return target

    def split(self, path, folder, *options):
        folder.mkdir()
        _run(self._prefix / "bin/llama-gguf-split", *options, path, folder / "m")
        return sorted(folder.iterdir())

    def merge(self, first_part, target):
        _run(self._prefix / "bin/llama-gguf-split", "--merge", first_part, target)
        return target
