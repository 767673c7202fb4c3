"""What can be shown about a GPU without one: compiling for it, devices, memory and messages."""

import json
import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from attention_service.backends import choose_device
from attention_service.backends.torch_device import triton_obstacle
from attention_service.batch import Chunk, Limits, StepBatch
from attention_service.models import check_model
from attention_service.runner import loading
from moesplit import MoesplitError
from moesplit.weights.checkpoint import Checkpoint
from tests.support.gpu.launches import intercepted
from tests.support.marks import long, mostly_long
from tests.support.models.backends import make_backend, make_runner
from tests.support.models.families import LAYERS, ONE_OF_EACH
from tests.support.services import environment, run

pytest.importorskip("triton")

SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 120: 99 << 10}  # for one block
KERNELS = {
    *("_rms_norm", "_add_norm", "_activate", "_soft_cap", "_rope_angles", "_finish_heads"),
    *("_attend", "_attend_latents", "_merge", "_score", "_select", "_convolve", "_recur", "_route"),
    *("_sinkhorn", "_mix", "_remember", "_pool", "_attend_compressed", "_store_heads", "_rope"),
}
NO_FLEET = SimpleNamespace(send=lambda *_: SimpleNamespace(receive=lambda _: None))


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("capability", "cases"),
    [
        (120, ["q8", "v3.2", "qwen3.5", "rows", "newest"]),
        *(pytest.param(each, ["f16,q8"], marks=pytest.mark.full) for each in SHARED_BYTES),
    ],
)
def test_the_kernels_compile_at_real_shapes_within_a_gpus_shared_memory(capability, cases):
    command = [sys.executable, "-m", "tests.support.gpu.compiling", str(capability), *cases]

    launches = json.loads(subprocess.check_output(command, env=environment(TRITON_INTERPRET=0)))

    assert {launch["kernel"] for launch in launches} == KERNELS
    assert [launch for launch in launches if launch["shared"] > SHARED_BYTES[capability]] == []
    # Latent attention's tile is the largest that fits, so it is the first to spill.
    assert [
        each for each in launches if each["kernel"] == "_attend_latents" and each["stack"]
    ] == []


@pytest.mark.full
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("cases", [["f16,q8"]])
def test_the_kernels_fit_the_tensor_memory_of_a_b200(cases):
    command = [sys.executable, "-m", "tests.support.gpu.compiling", "100", *cases]

    launches = json.loads(subprocess.check_output(command, env=environment(TRITON_INTERPRET=0)))

    assert "_attend_latents" in {launch["kernel"] for launch in launches}
    assert [launch for launch in launches if launch["tensor_columns"] > 512] == []


@pytest.mark.full
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("version", ["3.6.0", "3.7.1", "3.8.0"])
def test_the_kernels_compile_with_each_triton_that_a_cuda_torch_pins(version, tmp_path):
    """torch for the CPU pins none, so all other tests get the newest."""
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
    subprocess.check_call([*pip, "--target", tmp_path, f"triton=={version}"])
    variables = environment(TRITON_INTERPRET=0, PYTHONPATH=tmp_path)

    def output_of(*arguments):
        return subprocess.check_output([sys.executable, *arguments], env=variables, text=True)

    assert output_of("-c", "import triton; print(triton.__version__)").strip() == version
    launches = json.loads(output_of("-m", "tests.support.gpu.compiling", "89", "f16"))
    assert {launch["kernel"] for launch in launches} == KERNELS
    assert max(launch["shared"] for launch in launches) <= SHARED_BYTES[89]
    arguments = "tests.support.gpu.compiling_experts", "89", "qwen3-30b", "gpt-oss"
    assert (
        max(each["shared"] for each in json.loads(output_of("-m", *arguments))) <= SHARED_BYTES[89]
    )
    kinds = ["BF16", "Q8_0", "Q4_K", "MXFP4", "IQ3_S"]
    flags = ["--targets", "89", "--tokens", "1", "16", "100", "--types", *kinds]
    assert output_of("-m", "benchmarks.gpu.disassembly", *flags).count("|sm_89|") == 3 * len(kinds)


def test_triton_fuses_multiplications_and_warns_of_no_change_to_its_default(monkeypatch):
    monkeypatch.delenv("TRITON_DEFAULT_FP_FUSION", raising=False)
    program = """
import attention_service.backends.triton.kernels
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
assert make_backend(GPUTarget("cuda", 89, 32)).parse_options({}).enable_fp_fusion
"""

    subprocess.check_call([sys.executable, "-W", "error::UserWarning", "-c", program])


class Border(TorchDispatchMode):
    """Meta stands for a GPU. Only a copy may have tensors on both sides, and those are counted."""

    def __init__(self):
        super().__init__()
        self.copies = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        devices = [x.device.type for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        if len(set(devices)) < 2:
            return function(*args, **kwargs or {})  # reading a meta tensor's value raises
        assert function is torch.ops.aten.copy_.default, function
        self.copies["up" if devices[0] == "meta" else "down"] += 1
        return args[0]

    def launch(self, kernel, grid, args, options):
        tensors = [x for x in tree_leaves((args, options)) if torch.is_tensor(x)]
        assert all(x.is_meta and x.is_contiguous() for x in tensors), kernel.__name__
        assert min(grid) > 0


@pytest.mark.parametrize("family", mostly_long(ONE_OF_EACH, "gemma4", "glm-5.2", "deepseek4"))
@pytest.mark.parametrize("name", ["triton", "torch"])
def test_a_step_stays_on_its_device_but_for_one_copy_each_way_in_a_layer(name, family, tiny_model):
    path, border = tiny_model(family).gguf, Border()
    layers = len(Checkpoint(path).moe_layers)
    chunks = [Chunk([5], 40, [3, 1], 1), Chunk([6] * 70, 0, [0, 2, 4], 1)]
    with border, intercepted(border.launch):
        limits = Limits(8, 128, 4, 4, kv_type="q8")
        runner = make_runner(path, NO_FLEET, name, limits, device=torch.device("meta"))
        border.copies.clear()

        runner._backend.memory().pages.copy(3, 0)
        runner.step(StepBatch.pack(chunks))

    # Also the step's indices and embeddings, and its logits.
    assert border.copies == {"up": layers + 2, "down": layers + 1}


@pytest.mark.parametrize("kind", ["F32", "Q4_0"])
def test_the_survey_foretells_the_devices_memory(kind, tiny_model):
    path, device = tiny_model("deepseek-v3", kind=kind).gguf, torch.device("meta")
    with Border() as border, intercepted(border.launch):
        runner = make_runner(path, NO_FLEET, "triton", Limits(9, kv_type="q8"), device=device)

    def held(value):
        if torch.is_tensor(value):
            return value.nbytes
        if hasattr(value, "__dataclass_fields__"):
            return sum(held(getattr(value, field)) for field in value.__dataclass_fields__)
        if isinstance(value, dict | list | tuple):
            return sum(map(held, value.values() if isinstance(value, dict) else value))
        return 0

    footprint = check_model(Checkpoint(path))
    expected = footprint.gpu_weight_bytes + 10 * 32 * footprint.token_bytes("q8")
    assert held(runner._model) == pytest.approx(expected, abs=LAYERS * 64)  # the routers' biases


def test_memory_that_a_full_step_lacks_is_reported_at_the_start(tiny, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    checkpoint, backend = Checkpoint(tiny.gguf), make_backend("torch", Limits(4), 96)
    backend.rehearsal_tokens = 512
    monkeypatch.setattr(backend.ops, "attention", exhausted)

    with pytest.raises(MoesplitError, match="lower --kv-tokens or --chunk-tokens"):
        loading.load(checkpoint, SimpleNamespace(start=lambda *_: backend), Limits(4), NO_FLEET)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_asking_for_a_gpu_that_is_not_there_gives_the_remedy(tiny):
    done = run("attention", tiny.gguf, "--listen", ":0", "--experts", ":1", "--device", "cuda")

    assert done.returncode == 1
    assert "cannot use --device cuda" in done.stderr
    assert "--device cpu" in done.stderr


def test_a_driver_without_the_gpu_extra_gives_the_remedy_and_the_cpu(monkeypatch, caplog):
    monkeypatch.setattr("shutil.which", lambda program: program)
    monkeypatch.setattr("attention_service.backends.find_spec", lambda _: None)

    assert choose_device("auto", "auto", 1).is_host
    assert "pip install '.[gpu]'" in caplog.text


def test_what_keeps_triton_from_running_is_named(monkeypatch):
    assert triton_obstacle((8, 9)) is None
    assert "Ampere" in triton_obstacle((7, 5))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", "")
    assert "install gcc" in triton_obstacle((8, 9))


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("capability", "models"), [(120, ["granite"]), *(long(each, []) for each in SHARED_BYTES)]
)
def test_the_experts_kernels_compile_at_real_shapes(capability, models):
    command = [
        sys.executable,
        "-m",
        "tests.support.gpu.compiling_experts",
        str(capability),
        *models,
    ]

    launches = json.loads(subprocess.check_output(command, env=environment(TRITON_INTERPRET=0)))

    kernels = {launch["kernel"] for launch in launches}
    assert kernels == {"pair_matvec", "group_pairs", "grouped_matmul", "sum_pairs"}
    assert [launch for launch in launches if launch["shared"] > SHARED_BYTES[capability]] == []
    assert [each for each in launches if each["kernel"] == "pair_matvec" and each["stack"]] == []
    # A tile with fewer runs than threads has several times as many.
    assert max(each["barriers"] for each in launches if each["model"] == "granite") < 40
