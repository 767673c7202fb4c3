"""`moesplit bench --report`, and the program behind `make test-gpu`."""

import json
import subprocess
import sys
from types import SimpleNamespace

import gguf
import numpy as np
import psutil
import pytest

from benchmarks.gpu.suite import Part, check_outcome, run_parts, summarize
from benchmarks.models import qwen
from benchmarks.models.random_blocks import drawn_blocks
from moesplit.bench.cases import Case
from moesplit.bench.stopwatch import Stopwatch
from moesplit.v1 import inference_pb2 as pb
from tests.support.services import environment, run, wait_until

SMI = "#!/bin/sh\necho 'NVIDIA L4, 23034 MiB, 8.9, 550.54.15, 4, 16'\n"


def test_a_report_has_the_hardware_the_speeds_and_no_secret(tiny, tmp_path):
    path, smi = tmp_path / "report.json", tmp_path / "nvidia-smi"
    smi.write_text(SMI)
    smi.chmod(0o755)
    flags = "--rounds", 2, "--cases", "short,long", "--device", "cpu", "--token", "hunter2"

    done = run("bench", tiny.gguf, *flags, "--report", path, PATH=f"{tmp_path}:/usr/bin:/bin")

    report = json.loads(path.read_text())
    short, long = report["cases"]
    assert (done.returncode, report["format_version"], report["complete"]) == (0, 1, True)
    assert report["hardware"]["cores"] <= psutil.cpu_count()
    assert report["hardware"]["gpus"][0]["name"] == "NVIDIA L4"
    assert report["hardware"]["gpus"][0]["compute_capability"] == "8.9"
    assert report["versions"]["numpy"] == np.__version__
    assert "native" in report["device"]["backend"]
    assert report["device_experts"]["slots"] == 0
    assert f"{short['tokens_per_s']:.1f}" in done.stdout
    assert (len(short["rounds"]), short["step"]["steps"]) == (2, 2)
    # The client's clock runs around each step.
    step_s = sum(short["step"][part] for part in ("device_s", "hop_s", "experts_s"))
    assert 0 < short["step"]["experts_s"] < step_s < 64 / min(short["rounds"])
    assert (long["tokens_per_s"], long["skipped"][:12]) == (None, "does not fit")
    assert "hunter2" not in path.read_text()


def test_a_decode_case_splits_only_the_steps_after_all_of_its_prompts():
    activity = pb.Activity()

    def generate_many(requests):
        """The prompts take a slow step each."""
        for indices, seconds in ([0], 100), ([0, 1], 100), ([0, 1], 1), ([1], 1):
            activity.steps += 1
            activity.attention_s += seconds
            activity.hop_s += 2 * seconds
            activity.experts_s += 3 * seconds
            yield from ((i, pb.GenerateResponse(tokens=[pb.Token()])) for i in indices)

    client = SimpleNamespace(
        model_info=lambda: pb.GetModelInfoResponse(vocabulary_size=9),
        status=lambda: pb.GetStatusResponse(activity=activity),
        generate_many=generate_many,
    )

    result = Stopwatch(client).round(Case("", 4, steps=2, sequences=2))

    assert (result.steps, result.device_s, result.hop_s, result.experts_s) == (2, 2, 4, 6)


@pytest.mark.parametrize("name", ["missing/report.json", ".", "model.gguf"])
def test_a_wrong_place_for_the_report_is_refused_before_the_model_is_looked_at(name, tmp_path):
    done = run("bench", tmp_path / "none.gguf", "--report", tmp_path / name)

    assert done.returncode == 1
    assert "error: --report: " in done.stderr
    assert not list(tmp_path.iterdir())


def test_a_mistyped_model_leaves_an_earlier_report_alone(tmp_path):
    (report := tmp_path / "report.json").write_text("earlier")

    assert run("bench", tmp_path / "absent.gguf", "--report", report).returncode == 1
    assert report.read_text() == "earlier"


@pytest.mark.full
def test_a_failed_start_leaves_a_report_that_says_so(tiny, tmp_path):
    path = tmp_path / "report.json"

    done = run("bench", tiny.gguf, "--device", "cpu", "--context", 1 << 20, "--report", path)

    report = json.loads(path.read_text())
    assert (done.returncode, report["complete"], report["cases"]) == (1, False, [])
    assert "attention service ended" in report["error"]
    assert report["hardware"]["bytes_per_s"] > 0
    assert "did not start" in check_outcome(path).problem


@pytest.mark.full
def test_what_was_measured_outlives_a_service_that_dies(services, tiny, tmp_path):
    path = tmp_path / "report.json"
    flags = "--cases", "decode,short", "--rounds", 1000, "--device", "cpu", "--threads", 1
    bench = services.start("bench", tiny.gguf, *flags, "--report", path)
    wait_until(lambda: path.exists() and '"decode"' in path.read_text())
    children = psutil.Process(bench.process.pid).children()

    next(child for child in children if "attention" in child.cmdline()).kill()

    assert bench.process.wait(60) == 1
    report = json.loads(path.read_text())
    decode, short = report["cases"]
    assert decode["rounds"] and decode["error"] and short["error"]
    assert (report["complete"], report["error"]) == (False, "these cases failed: decode, short")


def test_the_suite_goes_on_past_a_failure_and_a_hang(tmp_path, capfd, monkeypatch):
    monkeypatch.setattr("benchmarks.gpu.suite._STOP_WAIT_S", 0.1)
    hang = (
        "import os, signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN); "
        "os.fork() or print(os.getpid()); time.sleep(600)"
    )
    parts = [
        Part("model", ["-c", "raise SystemExit('no room')"], 0),
        Part("bench", ["-c", "print('ran')"], 0, needs="model"),
        Part("hang", ["-c", hang], 0),
        Part("last", ["-c", "import os; print(os.environ['X'])"], 0.97, variables={"X": "set"}),
    ]

    status = summarize(run_parts(parts, 100, tmp_path), tmp_path)

    problems = [each["problem"] for each in json.loads((tmp_path / "summary.json").read_text())]
    assert status == 1
    assert problems[:2] == ["failed with status 1", "was not run, for lack of the model"]
    assert problems[2].startswith("was stopped after") and problems[3] is None
    assert (tmp_path / "model.log").read_text() == "no room\n"
    assert (tmp_path / "last.log").read_text() == "set\n"
    assert "no room" in capfd.readouterr().out
    wait_until(lambda: has_ended(int((tmp_path / "hang.log").read_text())))


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_suite_counts_a_replaced_kernel_as_a_failure(tmp_path):
    checks = [{"name": "route", "problem": ""}, {"name": "attention", "problem": "differs"}]
    device = {"checks": checks, "plain_reason": "", "eager_reason": "no capture", "check_s": 1}
    (path := tmp_path / "bench.json").write_text(json.dumps({"device": device}))

    assert check_outcome(path).problem == "attention differs; no capture"


def test_the_whole_model_has_the_size_of_the_real_one():
    model = qwen.MODELS["qwen3-30b"]
    values = sum(np.prod(shape) for _, shape in qwen.tensor_plan(model).values())

    assert round(values / 1e9, 1) == 30.5
    assert round(qwen.weight_bytes(model) / 1e9, 1) == 18.6


def test_blocks_from_a_pool_make_different_rows_of_the_right_spread(rng):
    data = drawn_blocks(rng, "Q4_K", (4, 2000, 1024), 0.01)

    values = gguf.dequantize(data, gguf.GGMLQuantizationType.Q4_K).reshape(-1, 1024)
    assert values.std() == pytest.approx(0.01, rel=0.2)
    assert len(np.unique(data.reshape(len(values), -1), axis=0)) == len(values)


@pytest.mark.full
@pytest.mark.timeout(600)
def test_the_suite_runs_every_part_on_the_cpu(tmp_path):
    folders = "--results", tmp_path / "results", "--scratch", tmp_path / "scratch"
    flags = (
        "--device",
        "cpu",
        "--shape",
        "qwen3-small",
        "--tests",
        "tests/gpu/test_triton.py -k rout",
    )
    command = [sys.executable, "-m", "benchmarks.gpu.suite", *folders, *flags]

    done = subprocess.run(command, env=environment(), capture_output=True, text=True)

    summary = json.loads((tmp_path / "results/summary.json").read_text())
    assert [each["part"] for each in summary if each["problem"]] == ["matmul"], done.stdout
    assert "needs a GPU" in (tmp_path / "results/matmul.log").read_text()
    assert done.returncode == 1
    report = json.loads((tmp_path / "results/bench.json").read_text())
    assert len([case for case in report["cases"] if case["tokens_per_s"]]) == 7
    assert "µs on the device" in (tmp_path / "results/layer.log").read_text()
    assert " passed" in (tmp_path / "results/kernel-tests.log").read_text()
    assert not list((tmp_path / "scratch").iterdir())
