"""The kernels under other compilers, sanitizers and emulated CPUs, through native/driver.cpp."""

import functools
import io
import platform
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock

from attention_service.batch import Limits
from attention_service.ops import Heads, RouterSpec
from moesplit.host.cpu import grid_of
from tests.support.marks import long
from tests.support.models.backends import make_backend, one_sequence, run_ops
from tests.support.models.blocks import (
    TYPES,
    agrees_with_the_expert_oracle,
    block_size,
    oracle_experts,
    random_biases,
    random_weights,
    relative_error,
    token_errors,
)
from tests.support.models.oracles import oracle_delta, oracle_sparse, random_delta
from tests.support.models.sampling import reference_draw
from tests.support.programs import program

pytestmark = pytest.mark.timeout(3600)  # the first run compiles

TESTS = Path(__file__).parents[1]
ADDRESS = "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS"
ONLY_PORTABLE = "-DMOESPLIT_PORTABLE_ONLY=ON"
# The compiler, its flags, and options for CMake.
BUILDS = {
    "gcc": ("g++", "-O3"),
    "clang": ("clang++", "-O3 -Werror"),
    "aarch64": (
        "aarch64-linux-gnu-g++",
        "-O3 -static",
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
    ),
    "address": ("g++", ADDRESS),
    "address-portable": ("g++", ADDRESS, ONLY_PORTABLE),
    "thread": ("g++", "-O1 -fsanitize=thread", ONLY_PORTABLE),
}


@functools.cache
def build(name):
    compiler, flags, *options = BUILDS[name]
    folder, cmake = TESTS.parent / "build" / f"driver-{name}", program("cmake")
    options += [f"-DCMAKE_CXX_COMPILER={program(compiler)}", f"-DCMAKE_CXX_FLAGS={flags}"]
    options += ["-GNinja", f"-DCMAKE_MAKE_PROGRAM={program('ninja')}"]
    with FileLock(f"{folder}.lock"):  # another worker may want the same build
        subprocess.run([cmake, "-S", TESTS / "native", "-B", folder, *options], check=True)
        subprocess.run([cmake, "--build", folder], check=True)
    return folder / "driver"


def drive(command, isa, threads, arrays):
    blobs = [a.encode() if isinstance(a, str) else bytes(np.ascontiguousarray(a)) for a in arrays]
    stdin = b"".join(len(blob).to_bytes(8, "little") + blob for blob in blobs)
    done = subprocess.run([*command, isa, str(threads)], input=stdin, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    stdout = io.BytesIO(done.stdout)
    sizes = iter(lambda: int.from_bytes(stdout.read(8), "little"), 0)
    return [np.frombuffer(stdout.read(size), np.float32) for size in sizes]


def ints(*values):
    return np.array(values, np.int32)


def matrix(kind, data, shape):
    return [kind, ints(*(1, *shape)[-3:]), data, np.frombuffer(grid_of(kind), np.uint8)]


def check_experts(command, isa, rng):
    """Every type, with every size of tile."""
    counts, script, expected = [*range(1, 8), 20], [], []
    for kind in TYPES:
        size = block_size(kind)
        hidden, width = {1: (37, 45), 32: (96, 288)}.get(size, (3 * size, size))
        shapes = [(2, width, hidden)] * 2 + [(2, hidden, width)]
        data, values = zip(*(random_weights(rng, kind, *shape) for shape in shapes), strict=True)
        x, weights = rng.standard_normal((20, hidden), np.float32), rng.random((20, 2), np.float32)
        ids = np.stack([np.ones(20), rng.integers(-1, 1, 20)], axis=1).astype(np.int32)
        script += [
            "experts",
            *(a for pair in zip(data, shapes, strict=True) for a in matrix(kind, *pair)),
        ]
        biases = random_biases(rng, shapes) if kind in ("F16", "MXFP4") else []
        script += [*(biases or [""] * 3), x, ids, weights, ints(*counts)]
        expected.append(oracle_experts(x, ids, weights, values, [kind] * 3, biases))

    outputs = iter(drive(command, isa, 5, script))

    for kind, sums in zip(TYPES, expected, strict=True):
        *parts, whole = (next(outputs) for _ in counts)
        assert agrees_with_the_expert_oracle(whole, sums), kind
        assert relative_error(next(outputs), sums[0]) < 0.05, kind
        assert all((part == whole[: len(part)]).all() for part in parts), kind


def check_rows(command, isa, rng):
    ids, script, expected = rng.integers(0, 9, 35, np.int32), [], []
    for kind in TYPES:
        data, values = random_weights(rng, kind, 9, 512)
        script += ["rows", *matrix(kind, data, values.shape), ids]
        expected.append(values[ids].reshape(-1))

    np.testing.assert_array_equal(drive(command, isa, 1, script), expected)


def check_layer(command, isa, rng, kv_type):
    tokens, hidden, head_dim, window = 300, 50, 40, 280
    shapes = [(6 * head_dim, hidden), (2 * head_dim, hidden), (2 * head_dim, hidden), (12, hidden)]
    shapes += [(3, hidden, 2 * head_dim), (1, hidden)]
    *qkv, scores, stack, share = (rng.standard_normal(shape, np.float32) / 5 for shape in shapes)
    x, norm = rng.standard_normal((tokens, hidden), np.float32), rng.random(hidden, np.float32)
    frequencies, sinks = rng.random(head_dim // 4, np.float32), rng.random(6, np.float32)
    script = ["layer", ints(2, head_dim, window, 3, kv_type == "q8")]
    script += [
        a for values in (*qkv, scores, stack, share) for a in matrix("F32", values, values.shape)
    ]
    script += [sinks, norm, frequencies, x]
    backend = make_backend("torch", Limits(10, kv_type=kv_type), hidden)

    def reference(x, ops=backend.ops):
        h, angles = (
            ops.rms_norm(x, torch.tensor(norm), 1e-6),
            ops.rope_angles(torch.tensor(frequencies), 1.1),
        )
        q, k, v = ops.project(h, *map(torch.tensor, qkv))
        q, k = ops.rope(q, angles, head_dim, False), ops.rope(k, angles, head_dim, True)
        router = ops.load_router(RouterSpec(12, 3, sigmoid=True, groups=4, groups_used=2))
        _, routing = ops.route(x, ops.add(x, h, 0.5) @ torch.tensor(scores).T, router)
        heads = ops.attention(
            *(Heads(y, head_dim) for y in (q, k, v)),
            ops.new_cache(2, head_dim),
            0.2,
            window,
            torch.tensor(sinks),
        )
        gate, up = ops.center(h) + torch.tensor(norm), ops.soft_cap(2 * x, 3)
        latents = ops.gate(ops.activate("geglu", gate, up), h @ torch.tensor(share).T)
        cache = ops.new_latent_cache(hidden, 2 * head_dim)
        mixed = ops.latent_attention(
            ops.project_heads(q, torch.tensor(stack)),
            *map(Heads, (q, latents, v), (2 * head_dim, hidden, 2 * head_dim)),
            cache,
            0.1,
        )
        return {"heads": heads, "mixed": mixed, "weights": routing.weights}

    whole = drive(command, isa, 1, [*script, ints(tokens)])
    chunked = drive(command, isa, 5, [*script, ints(33, 2, 263, 1, 1)])

    expected = run_ops(backend, one_sequence(tokens), x, reference)
    for index, name in enumerate(["heads", "mixed"]):
        # The reference's cache is f32, or q8 that was not rounded to f16 first.
        assert relative_error(whole[index], expected[name].reshape(-1)) < (
            5e-3 if kv_type == "q8" else 1e-3
        )
        np.testing.assert_array_equal(np.concatenate(chunked[index::3]), whole[index])
    np.testing.assert_allclose(whole[2], expected["weights"][-1], rtol=1e-5)


def check_sequence(command, isa, rng, kv_type):
    (spec, widths), top_k = random_delta(rng, 1, 2, 32, 64, True), 35
    widths += [9 * 36, 36, 9, 2 * 40, 2 * 6, 40, 6]
    x = [rng.standard_normal((50, w)).astype(np.float16).astype(np.float32) for w in widths]
    script = ["sequence", ints(1, 32, 64, top_k, kv_type == "q8"), ints(*widths), ints(2, 47, 1)]

    parts = drive(command, isa, 3, [*script, spec.taps, spec.decay_scales, spec.decay_biases, *x])

    recalled, mixed = (np.concatenate(parts[index::2]).reshape(50, -1) for index in (0, 1))
    assert relative_error(recalled, oracle_delta(spec, *x[:5])) < 3e-6
    expected, margins = oracle_sparse(*x[5:], top_k, 0.2)
    bound, margin = (0.03, 0.6) if kv_type == "q8" else (1e-5, 1e-3)
    assert token_errors(mixed, expected)[margins > margin].max() < bound


def check_logits(command, isa, rng):
    row, allowed = rng.standard_normal(3001, np.float32) * 2, rng.random(3001) < 0.8
    uniforms, changed = rng.random(9, np.float32), row.copy()
    changed[3] = (row[3] * 2 if row[3] < 0 else row[3] / 2) + 6
    changed, options = (
        np.where(allowed, changed, -np.inf),
        {"temperature": 1.5, "top_k": 900, "top_p": 0.9, "min_p": 0.001},
    )

    [ids] = drive(
        command, isa, 1, ["logits", row, np.packbits(allowed, bitorder="little"), uniforms]
    )

    drawn = [reference_draw(changed, uniform, 0.5, **options) for uniform in uniforms]
    assert ids.view(np.int32).tolist() == [*np.argsort(-row)[:5], *drawn]


def check_pool(command, threads):
    [runs] = drive(command, "portable", threads, ["pool", ints(65 * 60)])

    assert runs.view(np.int32).tolist() == [60 * (64 - task) for task in range(64)]


def check_all(command, rng):
    """Returns the instruction sets that it ran on."""
    isas = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).split()
    for isa in isas:
        check_experts(command, isa, rng)
        check_rows(command, isa, rng)
        check_layer(command, isa, rng, "f16")
        check_sequence(command, isa, rng, "f16")
        if isa == isas[0]:
            check_sequence(command, isa, rng, "q8")
            check_layer(command, isa, rng, "q8")
        check_logits(command, isa, rng)
    check_pool(command, 4)
    return isas


@pytest.mark.parametrize(
    "name", ["clang", "address-portable", "thread", pytest.param("address", marks=pytest.mark.full)]
)
def test_another_build_is_right_and_clean(name, rng):
    assert "portable" in check_all([build(name)], rng)


@pytest.mark.parametrize("threads", [2, 3, 16, pytest.param(128, marks=pytest.mark.full)])
def test_the_pool_runs_each_task_once_without_a_race(threads):
    check_pool([build("thread")], threads)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")
@pytest.mark.parametrize(
    ("name", "emulator", "cpu", "isas"),
    [
        ("gcc", "qemu-x86_64", "Nehalem", ["portable"]),
        long("gcc", "qemu-x86_64", "Haswell", ["avx2", "portable"]),
        ("aarch64", "qemu-aarch64", "neoverse-n1", ["neon", "portable"]),
        pytest.param("aarch64", "qemu-aarch64", "cortex-a72", ["portable"], marks=pytest.mark.full),
    ],
)
def test_an_emulated_cpu_gets_kernels_that_it_can_run(name, emulator, cpu, isas, rng):
    assert check_all([program(emulator), "-cpu", cpu, build(name)], rng) == isas
