"""Starting, stopping, and what a user sees when something is wrong."""

import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest

from benchmarks.support.rewrite import rewrite
from moesplit import InferenceClient
from moesplit.net.address import Address
from tests.support.generating import complete
from tests.support.marks import long
from tests.support.models.families import HIDDEN
from tests.support.services import environment, health, run, wait_until

ROOT = Path(__file__).parents[2]


def assert_refused(result, message):
    assert result.returncode == 1, result.stderr
    assert re.search(message, result.stderr), result.stderr
    assert "Traceback" not in result.stderr


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("stop", [signal.SIGINT, long(signal.SIGTERM), signal.SIGKILL])
@pytest.mark.parametrize("when", ["starting", "serving"])
def test_stopping_serve_leaves_no_process_and_no_socket(stop, when, services, tiny):
    sockets = services.folder / "t"
    sockets.mkdir()
    serve = services.start("serve", tiny.gguf, "--port", 0, "--grpc-port", 0, TMPDIR=sockets)
    parent = psutil.Process(serve.process.pid)
    wait_until(lambda: len(parent.children()) == 3)
    if when == "serving":
        serve.wait_for_log("ready at")
    children = parent.children(recursive=True)

    os.killpg(serve.process.pid, stop)  # as a terminal does

    assert serve.process.wait(30) == (-stop if stop == signal.SIGKILL else 0)
    wait_until(lambda: all(map(is_gone, children)), timeout_s=20)
    assert not list(sockets.iterdir())


@pytest.mark.full
def test_serve_restarts_a_service_that_dies_but_not_for_ever(services, tiny):
    serve, address = services.serve(tiny.gguf, "--threads", 1, "--device", "cpu")

    def kill(name):
        def find():
            return [
                c
                for c in psutil.Process(serve.process.pid).children()
                if not is_gone(c) and name in c.cmdline()
            ]

        [child] = wait_until(find)
        child.kill()
        wait_until(lambda: is_gone(child))

    with InferenceClient(address) as client:
        expected = complete(client, [5, 6], max_tokens=9).tokens
        kill("expert")
        assert complete(client, [5, 6], max_tokens=9).tokens == expected  # it waits for the node
        kill("attention")
        kill("gateway")
        wait_until(lambda: health(serve.address) == 200 and client.is_serving())
        assert complete(client, [5, 6], max_tokens=9).tokens == expected
    for _ in range(5):
        kill("expert")

    assert serve.process.wait(30) == 1
    assert "the expert service was killed, perhaps for lack of memory, and has been" in serve.log


@pytest.mark.full
def test_a_restarted_attention_service_waits_for_its_list_to_be_mended(services, tiny, tmp_path):
    listing = tmp_path / "nodes"
    listing.write_text(node := services.expert(tiny.gguf).address)
    serve, address = services.serve(tiny.gguf, "--experts", f"@{listing}", "--device", "cpu")
    [child] = [
        c for c in psutil.Process(serve.process.pid).children() if "attention" in c.cmdline()
    ]

    listing.write_text("oops")
    child.kill()

    serve.wait_for_log("(?s)attention: listening on.*attention: listening on")
    listing.write_text(node)
    with InferenceClient(address) as client:
        wait_until(client.is_serving)


def test_the_curl_line_that_serve_prints_works(server):
    line = re.search(r"  (curl .*)", server.process.log)[1]

    result = subprocess.run(line, shell=True, capture_output=True, text=True, timeout=60)

    if result.returncode == 127:
        pytest.skip("needs curl")
    assert '"object":"chat.completion"' in result.stdout


def test_serve_takes_variables_remote_nodes_and_a_folder(services, tiny, tmp_path):
    node = services.expert(tiny.gguf)

    serve, _ = services.serve(tiny.gguf.parent, MOESPLIT_EXPERTS=node.address, MOESPLIT_CONTEXT=99)

    assert health(serve.address) == 200
    assert "context of 99 tokens" in serve.log
    assert len(psutil.Process(serve.process.pid).children()) == 2


def test_variables_meant_for_others_are_left_alone(services, tiny):
    variables = {"MOESPLIT_LAYERS": "0-0", "MOESPLIT_CONTEXT": "tcp://127.0.0.1:1"}

    assert health(services.serve(tiny.gguf, **variables)[0].address) == 200


def test_the_instruction_set_can_be_chosen_and_is_logged(services, tiny):
    serve, _ = services.serve(tiny.gguf, "--device", "cpu", "--threads", 3, MOESPLIT_ISA="portable")

    assert serve.log.count("portable kernels on 3 threads") == 2


@pytest.mark.full
def test_bench_times_the_cases_that_fit(tiny):
    flags = "--rounds", 2, "--cases", "short,batch8,long"
    with Address("127.0.0.1").listen() as taken:  # as the images set one port for every service
        probes = f"127.0.0.1:{taken.getsockname()[1]}"
        result = run("bench", tiny.gguf, *flags, MOESPLIT_METRICS_LISTEN=probes)

    assert re.search(
        r"short .* \d+\.\d to .*\nbatch8 .* \d+\.\d to .*\nlong .* does not fit", result.stdout
    )


@pytest.mark.full
def test_a_port_in_use_is_named(services, tiny):
    node = services.expert(tiny.gguf)
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = taken.getsockname()[1]
        for *arguments, flag, value in [
            ("serve", tiny.gguf, "--grpc-port", 0, "--port", port),
            ("serve", tiny.gguf, "--port", 0, "--grpc-port", port),
            ("expert", tiny.gguf, "--listen", f"127.0.0.1:{port}"),
            ("expert", tiny.gguf, "--listen", ":0", "--stream-listen", f":{port}"),
            ("attention", tiny.gguf, "--experts", node.address, "--listen", f":{port}"),
            ("gateway", "--attention", node.address, "--port", port),
        ]:
            assert_refused(
                run(*arguments, flag, value),
                f"cannot listen on 127.0.0.1:{port}: it is already in use.* with {flag}",
            )
    assert_refused(run("expert", tiny.gguf, "--listen", node.address), "already in use")


@pytest.mark.full
def test_a_nodes_port_is_not_taken_for_an_attention_services(services, tiny):
    node = services.expert(tiny.gguf).address
    url = f"{services.gateway(node).address}/health"

    assert_refused(run("status", "--attention", node), "is another kind of service")
    wait_until(lambda: "is another kind of service" in httpx.get(url, trust_env=False).text)


def test_a_missing_template_is_found_before_the_model_is_looked_for():
    ports = "--port", 0, "--grpc-port", 0

    assert_refused(run("serve", "no.gguf", *ports, "--chat-template", "no.j2"), "cannot read no.j2")


@pytest.mark.parametrize("command", ["expert", "serve"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        (lambda data: data[: len(data) // 2], "is truncated"),
        (lambda data: b"hello, world", "is not a GGUF file"),
    ],
)
def test_a_bad_file_is_named(command, content, message, tiny, tmp_path):
    path = tmp_path / "my modèl.gguf"
    if content:
        path.write_bytes(content(tiny.gguf.read_bytes()))

    result = run(command, path, MOESPLIT_LISTEN=":0", MOESPLIT_PORT=0, MOESPLIT_GRPC_PORT=0)

    assert_refused(result, f"my modèl.gguf'? {message}")


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "dbrx", "dbrx.expert_count": 8}, {}, "architecture 'dbrx'"),
        (
            {},
            {"output_norm.weight": ("TQ2_0", np.zeros(66, np.uint8))},
            "unsupported tensor type TQ2_0",
        ),
        (
            {},
            {"blk.1.attn_q.scale": ("F32", np.ones(HIDDEN, np.float32))},
            "tensor 'blk.1.attn_q.scale'",
        ),
        ({}, {"blk.2.attn_v.weight": None}, "lacks the tensor blk.2.attn_v.weight"),
        ({"granitemoe.attention.head_count_kv": 3}, {}, "attn_k.weight in the shape"),
        ({"granitemoe.expert_used_count": 9}, {}, "uses 9 experts"),
        ({"granitemoe.block_count": "many"}, {}, "must be of type int"),
        ({"granitemoe.rope.scaling.type": "longrope"}, {}, "RoPE scaling"),
        ({"tokenizer.ggml.pre": "novel"}, {}, "pre-tokenizer 'novel'"),
    ],
)
def test_a_model_that_cannot_be_run_as_written_is_refused(
    metadata, tensors, message, tiny, tmp_path
):
    path = rewrite(tiny.gguf, tmp_path / "odd.gguf", metadata, tensors)

    result = run(
        "attention", path, "--listen", ":0", "--experts", f"unix:{tmp_path}/none", "--device", "cpu"
    )

    assert_refused(result, f"odd.gguf .*{message}")


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["expert"], {}, "--listen ADDR is required"),
        (["expert", "--listen", "8000"], {}, "--listen: '8000' is not an address"),
        (["expert", "--listen", ":0"], {"MOESPLIT_THREADS": "0"}, "MOESPLIT_THREADS: '0' is not"),
        (["expert", "--listen", ":0"], {"MOESPLIT_ISA": "z80"}, "MOESPLIT_ISA is 'z80'.*portable"),
        (["expert", "--listen", ":0", "--layers", "1-7"], {}, "has layers 0-2"),
        (["expert", "--listen", ":0", "--memory", "64"], {}, "'64' is not a size such as 64G"),
        (
            ["expert", "--listen", ":0", "--tls-key", "k"],
            {},
            "--tls-cert and --tls-key go together",
        ),
        (["plan", "--split", "width", "--replicas", "2"], {}, "takes no --replicas"),
        (["attention", "--listen", ":0", "--experts", "@/no/such"], {}, "cannot read /no/such"),
        (["serve", "--experts", "unix:none", "--weight", "2"], {}, "--weight is for a local node"),
        (["serve", "--metrics-listen", ":65535"], {}, "--metrics-listen, so it can be at most"),
        (["expert", "--listen", "a:1,b:2"], {}, "'a:1,b:2' is not an address"),
        (["serve", "--host", ""], {}, "--host: it is empty"),
        (["serve", "--api-key", " "], {}, "--api-key: it is empty"),
        (["serve", "--context", "5000"], {}, "more than the model's own 1024"),
        long(
            ["serve", "--context", "500", "--kv-tokens", "100"], {}, "does not fit in --kv-tokens"
        ),
        (["serve", "--backend", "native", "--device", "cuda:0"], {}, "only on the CPU"),
        long(["serve", "--device", "cuda:99"], {}, "cannot use .*cuda:99"),
    ],
)
def test_a_bad_flag_is_named(arguments, variables, message, tiny):
    result = run(*arguments, tiny.gguf, MOESPLIT_PORT=0, MOESPLIT_GRPC_PORT=0, **variables)

    assert_refused(result, message)


def test_a_stop_signal_while_an_error_is_being_reported_leaves_no_traceback():
    """`serve` sends one to a child that may just have failed as its sibling did."""
    program = """
import signal, sys
from moesplit.cli.main import main, process
process.printable = lambda _: signal.raise_signal(signal.SIGTERM)
sys.exit(main())
"""

    result = subprocess.run(
        [sys.executable, "-c", program, "plan", "./absent.gguf"], capture_output=True, text=True
    )

    assert (result.returncode, result.stderr) == (-signal.SIGTERM, "")


def test_chat_without_a_server_says_how_to_start_one():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        result = run("chat", "--url", f"127.0.0.1:{unused.getsockname()[1]}", input="hi\n")

    assert_refused(result, "cannot reach .* start `moesplit serve`")


def test_services_import_neither_each_other_nor_torch():
    packages = {"attention_service", "expert_service", "gateway"}
    for package in packages:
        code = f"import sys, {package}.main; print(*sys.modules)"
        loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
        assert set(loaded) & {*packages, "torch"} == {package}


def test_every_missing_prerequisite_is_named_with_its_remedy():
    def check(**variables):
        script = ROOT / "scripts/prerequisites.sh"
        return subprocess.run(
            ["sh", script], env=environment(**variables), capture_output=True, text=True
        )

    result = check(PYTHON="no-python", CXX="no-compiler")

    assert result.returncode == 1
    assert re.search(
        r"Python 3.11.*apt install python3.*C\+\+20.*apt install g\+\+", result.stderr, re.S
    )
    assert check(PYTHON=sys.executable).returncode == 0
