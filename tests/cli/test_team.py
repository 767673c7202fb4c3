"""`serve` as a team runs it: from a file, with HTTPS, named keys, logs and metrics."""

import json
import re
import signal
import ssl
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import grpc
import httpx
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from moesplit import InferenceClient, Security
from moesplit.host.process import printable
from moesplit.release import RELEASE
from moesplit.v1 import chat_pb2, chat_pb2_grpc
from tests.gateway.conftest import AGENT_TEMPLATE
from tests.support.certificates import Certificates
from tests.support.fleets import NATIVE
from tests.support.gateway.scripted import info_for, scripted
from tests.support.generating import complete
from tests.support.services import Services, environment, run, wait_until

ROOT = Path(__file__).parents[2]
CHAT = {"messages": [{"role": "user", "content": "private words"}], "seed": 1, "ignore_eos": True}


@pytest.fixture(scope="module")
def team(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("team")
    pems = Certificates(folder, "127.0.0.1")
    (folder / "keys").write_bytes(b"\xef\xbb\xbfann first-long-key \r\nbo second-long-key\r\n")
    settings = {
        "model": str(tiny.gguf),
        "port": 0,
        "grpc-port": 0,
        "chat-port": 0,
        "threads": 1,
        "device": "cpu",
        "https-cert": pems.cert,
        "https-key": pems.key,
        "api-key-file": f"{folder}/keys",
        "alias": "ours",
        "max-output-tokens": 150,
        "log-format": "json",
        "metrics-listen": ":0",
    }
    (folder / "c.toml").write_text("".join(f"{k} = {json.dumps(v)}\n" for k, v in settings.items()))
    with Services() as services:
        service = services.start("serve", "--config", folder / "c.toml")
        url = service.wait_for_log(r"ready at (https\S+)/v1")[1]
        chat = service.wait_for_log(r"chat over gRPC is at ([\d.:]+)")[1]
        yield SimpleNamespace(service=service, url=url, chat=chat, folder=folder, ca=pems.ca)


def call(team, path, body=None, key="first-long-key", **headers):
    return httpx.request(
        "POST" if body else "GET",
        team.url + path,
        json=body,
        headers={"x-api-key": key, **headers},
        verify=ssl.create_default_context(cafile=team.ca),
        trust_env=False,
    )


def logged(team, request_id, service):
    def find():
        lines = map(json.loads, team.service.log.split("\n")[:-1])
        return next(
            (e for e in lines if e.get("id") == request_id and e["service"] == service), None
        )

    return wait_until(find)


def samples(text):
    families = text_string_to_metric_families(text)
    return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}


def test_a_request_is_logged_by_both_services_and_counted_for_its_key(team):
    before = samples(call(team, "/metrics").text)
    call(team, "/v1/chat/completions", CHAT | {"max_tokens": 1})

    reply = call(
        team,
        "/chat/completions",
        CHAT | {"max_tokens": 5},
        "second-long-key",
        **{"x-request-id": "r-1"},
    )

    usage = reply.json()["usage"]
    line = logged(team, "r-1", "gateway")
    assert reply.headers["x-request-id"] == "r-1"
    assert (line["key"], line["status"], line["model"], line["level"]) == (
        "bo",
        200,
        "ours",
        "INFO",
    )
    assert (line["prompt_tokens"], line["generated_tokens"]) == (usage["prompt_tokens"], 5)
    assert line["cached_tokens"] == usage["prompt_tokens"] - 1
    assert line["queue_s"] <= line["first_token_s"] <= line["total_s"]
    assert re.match(r"20\d\d-\d\d-\d\dT", line["time"])
    assert logged(team, "r-1", "attention")["tenant"] == "bo"
    assert not re.search("private|second", team.service.log)
    after = samples(call(team, "/metrics").text)
    gains = {key: value - before.get(key, 0) for key, value in after.items()}
    assert gains["moesplit_key_tokens_total", "bo", "generated"] == 5
    assert gains["moesplit_key_requests_total", "ann"] == 1
    counts = [
        gains[f"moesplit_http_{n}_seconds_count",] for n in ("queue", "first_token", "token_gap")
    ]
    assert counts == [2, 2, 4]


def test_a_refusal_gets_an_id_of_ours_and_a_line(team):
    reply = call(team, "/v1/models%0Aforged", key="wrong", **{"x-request-id": "a b"})

    line = logged(team, reply.headers["x-request-id"], "gateway")
    assert line["status"] == 401
    assert 'route="GET /v1/models\\nforged"' in line["message"]


def test_the_operator_caps_every_answer(team):
    chat = call(team, "/v1/chat/completions", CHAT).json()
    message = call(team, "/v1/messages", CHAT | {"max_tokens": 300}).json()

    assert (chat["usage"]["completion_tokens"], chat["choices"][0]["finish_reason"]) == (
        150,
        "length",
    )
    assert (message["usage"]["output_tokens"], message["stop_reason"]) == (150, "max_tokens")


def test_status_and_chat_go_through_the_gateway(team):
    access = "--url", team.url, "--https-ca", team.ca, "--api-key", "first-long-key"

    status = run("status", *access).stdout
    chat = run("chat", "the mat?", "--temperature", 0, *access, input="the cat\r\nsat\r\n")

    assert re.search(r"ours \(granitemoe, F32\), with a context of [\d,]+ tokens", status)
    assert "0 running and 0 waiting" in status
    assert "kept for prefixes" in status
    assert status.count(RELEASE) == 3
    body = {"messages": [{"role": "user", "content": "the cat\nsat\n\nthe mat?"}], "temperature": 0}
    expected = call(team, "/v1/chat/completions", body).json()
    assert chat.stdout == printable(expected["choices"][0]["message"]["content"]) + "\n"
    assert re.fullmatch(
        rf"\[{expected['usage']['completion_tokens']} tokens, [\d.]+ tokens/s]\n", chat.stderr
    )
    assert "--https-ca" in run("status", "--url", team.url).stderr


def test_chat_over_grpc_answers_as_http_does_and_wants_a_key(team):
    request = chat_pb2.ChatRequest(messages=CHAT["messages"], sampling={"seed": 1}, max_tokens=20)
    expected = call(
        team, "/v1/chat/completions", {**CHAT, "ignore_eos": False, "max_tokens": 20}
    ).json()
    with grpc.secure_channel(
        team.chat, grpc.ssl_channel_credentials(Path(team.ca).read_bytes())
    ) as channel:
        ask = chat_pb2_grpc.ChatStub(channel).Chat
        key = [("authorization", "Bearer first-long-key"), ("x-request-id", "r-2")]

        responses = list(ask(request, metadata=key))

        assert "".join(r.text for r in responses) == expected["choices"][0]["message"]["content"]
        assert responses[-1].usage.completion_tokens == expected["usage"]["completion_tokens"]
        assert logged(team, "r-2", "gateway")["status"] == "OK"
        assert ask(request).code() == grpc.StatusCode.UNAUTHENTICATED
        request.messages[0].role = "nobody"
        assert "messages.0.role" in ask(request, metadata=key).details()


def test_the_grpc_example_sends_back_the_reasoning_the_call_and_its_result(services, certificates):
    call = "<tool_call><function=weather><parameter=city>Oslo</parameter></function></tool_call>"
    with scripted(services, ["hm</think>", call], info=info_for(AGENT_TEMPLATE)) as model:
        tls = "--https-cert", certificates.cert, "--https-key", certificates.key
        gateway = services.start(
            "gateway", "--attention", model.address, "--port", 0, "--chat-port", 0, *tls
        )
        address = gateway.wait_for_log(r"chat over gRPC is at (\S+)")[1]
        command = [sys.executable, ROOT / "examples/grpc_chat.py", address, certificates.ca]

        printed = subprocess.check_output(command, env=environment()).decode()

        assert printed.startswith('weather({"city": "Oslo"})')
        assert re.search(
            "Today's weather.*Bergen\\?.*hm.*Oslo.*9 degrees",
            model.prompt.replace("\\u0027", "'"),
            re.S,
        )


def test_the_dashboard_and_the_alerts_use_metrics_that_exist(team):
    call(team, "/v1/chat/completions", CHAT | {"max_tokens": 2})
    ports = re.findall(r"metrics are at (http://[\d.:]+)", team.service.log)
    texts = [
        call(team, "/metrics").text,
        *(httpx.get(f"{p}/metrics", trust_env=False).text for p in ports),
    ]
    rules = yaml.safe_load((ROOT / "operations/alerts.yaml").read_text())["groups"][0]["rules"]
    panels = json.loads((ROOT / "operations/dashboard.json").read_text())["panels"]
    queries = [
        each["expr"] for each in (*rules, *(t for panel in panels for t in panel["targets"]))
    ]

    used = set(re.findall(r"moesplit_\w+", " ".join(queries)))

    assert len(used) > 10
    assert used <= {name for text in texts for name, *_ in samples(text)}


def test_sighup_brings_new_keys_and_a_new_certificate_and_keeps_them_if_files_are_bad(team):
    def hang_up(awaited, times):
        team.service.process.send_signal(signal.SIGHUP)
        wait_until(lambda: team.service.log.count(awaited) == times)

    (team.folder / "keys").write_text("ann first-long-key\ncy third-long-key\n")
    Certificates(team.folder, "127.0.0.1")  # from another authority, in the same files
    hang_up("certificates again", 1)

    def statuses():
        return [
            call(team, "/v1/models", key=key).status_code
            for key in ("second-long-key", "third-long-key")
        ]

    assert statuses() == [401, 200]
    with grpc.secure_channel(
        team.chat, grpc.ssl_channel_credentials(Path(team.ca).read_bytes())
    ) as channel:
        refused = chat_pb2_grpc.ChatStub(channel).Chat(chat_pb2.ChatRequest())
        assert refused.code() == grpc.StatusCode.UNAUTHENTICATED
    (team.folder / "keys").write_text("")
    (team.folder / "cert.pem").write_text("half a file")
    hang_up("keeping what was read before", 2)
    assert statuses() == [401, 200]


def test_a_fleet_changes_its_token_and_certificates_while_serving(tiny, services, tmp_path):
    pems = Certificates(tmp_path, "127.0.0.1")
    tokens = tmp_path / "tokens"
    tokens.write_text("old\n")
    flags = "--token-file", tokens, "--tls-cert", pems.cert, "--tls-key", pems.key
    flags += "--tls-ca", pems.ca, "--tls-client-ca", pems.ca
    node = services.expert(tiny.gguf, "--threads", 1, *flags, listen=":0")
    attention = services.attention(
        tiny.gguf, [node], *NATIVE, *flags, listen=":0", security=pems.mutual(token="old")
    )
    gateway = services.gateway(attention.address, *flags[:-2])

    def answers():
        body = {"prompt": "a", "max_tokens": 2}
        return httpx.post(
            f"{gateway.address}/v1/completions", json=body, trust_env=False
        ).is_success

    for turn, text in enumerate(["old\nnew\n", "new\nold\n", "new\n"], 1):
        tokens.write_text(text)
        for service in gateway, node, attention:
            service.process.send_signal(signal.SIGHUP)
            wait_until(lambda s=service, n=turn: s.log.count("certificates again") == n)
            assert answers()
    with InferenceClient(attention.address, security=pems.mutual(token="old")) as client:
        assert not client.is_serving()
    assert "WARNING" not in attention.log

    Certificates(tmp_path, "127.0.0.1")
    for service in gateway, attention:
        service.process.send_signal(signal.SIGHUP)
    node.process.kill()
    node.process.wait()
    node = services.expert(tiny.gguf, "--threads", 1, *flags, listen=node.address)
    wait_until(answers)
    with InferenceClient(
        attention.address,
        security=Security(
            token_file=str(tokens), tls_ca=pems.ca, tls_cert=pems.cert, tls_key=pems.key
        ),
    ) as client:
        assert complete(client, [5], max_tokens=1).ids
    assert re.search(
        r"(?m)^20\d\d-\S+ INFO gateway: request id=\w+ route=\"POST /v1/completions\" status=200",
        gateway.log,
    )
