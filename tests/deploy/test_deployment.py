"""The Compose and Kubernetes files: what their tools make of them, and their commands at work."""

import json
import re
from dataclasses import replace

import kubernetes_validate
import pytest

from moesplit.cli.main import COMMANDS
from moesplit.config.flag import flags_of
from tests.support.deploy import deployments
from tests.support.deploy.containers import Engine
from tests.support.deploy.lan import new_lan
from tests.support.services import wait_until

MODEL = "/models/tiny-granitemoe"  # a checkpoint, so that a first start has to convert it
WORKLOADS = ("StatefulSet", "expert"), ("Deployment", "attention"), ("Deployment", "gateway")


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    return deployments.kubernetes_objects(tmp_path_factory.mktemp("kubernetes") / "copy", MODEL)


@pytest.fixture(scope="module")
def pods(objects):
    return {name: deployments.from_kubernetes(objects, kind, name) for kind, name in WORKLOADS}


@pytest.fixture(scope="module")
def composed():
    services = deployments.compose_services(MODEL=MODEL, MOESPLIT_TOKEN="secret")
    return {name: deployments.from_compose(service) for name, service in services.items()}


@pytest.fixture
def lan():
    with new_lan() as lan:
        yield lan


def ask(engine, gateway, key="none"):
    body = {"prompt": "the cat sat", "max_tokens": 8, "temperature": 0}
    headers = {"Authorization": f"Bearer {key}"}
    return engine.request(gateway, "8000/v1/completions", "POST", json=body, headers=headers)


def answer(engine, gateway, key="none"):
    reply = ask(engine, gateway, key)
    assert reply.is_success, reply.text
    return reply.json()["choices"][0]["text"]


def wait_for_nodes(attention, names):
    def are_warm():
        nodes = json.loads(attention.moesplit("status", "--json").stdout)["nodes"]
        warm = [n["name"] for n in nodes if 0 < n["experts_held"] == n["experts_assigned"]]
        return sorted(warm) == [f"{name}:50052" for name in names]

    wait_until(are_warm)
    assert "stream" not in attention.service.log  # the warning that the fast port is out of reach


def test_the_manifests_match_the_schemas_of_kubernetes(objects):
    for each in objects.values():
        kubernetes_validate.validate(each, kubernetes_validate.latest_version(), strict=True)


def test_the_manifests_refer_to_each_other(objects):
    for kind, name in WORKLOADS:
        pod = objects[kind, name]["spec"]["template"]
        service = objects["Service", name]["spec"]
        ports = {port["containerPort"] for port in pod["spec"]["containers"][0]["ports"]}
        assert service["selector"] == pod["metadata"]["labels"]
        assert {port["port"] for port in service["ports"]} <= ports
    source = objects["Service", "source"]["spec"]
    assert source == objects["Service", "attention"]["spec"] | {"publishNotReadyAddresses": True}
    experts = objects["StatefulSet", "expert"]["spec"]
    assert objects["Service", experts["serviceName"]]["spec"]["clusterIP"] == "None"
    assert objects["PodDisruptionBudget", "expert"]["spec"]["selector"] == experts["selector"]
    target = objects["HorizontalPodAutoscaler", "expert"]["spec"]["scaleTargetRef"]
    assert (target["kind"], target["name"]) in objects


def test_every_variable_is_a_flag_and_draining_fits_the_grace_period(composed, pods):
    flags = {f.variable for command in COMMANDS.values() for f in flags_of(command.config_type)}
    for container in (*composed.values(), *pods.values()):
        assert {name for name in container.variables if name.startswith("MOESPLIT_")} <= flags
        if container.arguments[0] != "gateway":
            assert float(container.variables["MOESPLIT_DRAIN_WAIT"]) + 5 <= container.grace_s


def test_the_gpu_override_changes_only_attention():
    plain, gpu = deployments.compose_services(), deployments.compose_services("compose.gpu.yaml")
    stages = re.findall(r" AS (\S+)", (deployments.DOCKER / "Dockerfile").read_text())

    assert [name for name in plain if plain[name] != gpu[name]] == ["attention"]
    assert gpu["attention"]["build"]["target"] == "cuda"
    assert gpu["attention"]["deploy"]["resources"]["reservations"]["devices"]
    assert {service["build"]["target"] for service in gpu.values()} <= set(stages)
    # Replicas could share none of these.
    assert not {"ports", "hostname", "container_name"} & set(plain["expert"])


@pytest.mark.full
def test_compose_scales_to_three_experts(composed, lan, services, tiny, tmp_path):
    engine = Engine(lan, services, tmp_path, tiny.folder.parent)
    first = {name: engine.start(container, name) for name, container in composed.items()}
    for name, running in first.items():
        engine.publish(name, running)
    for running in first.values():
        wait_until(running.is_healthy)
    alone = answer(engine, first["gateway"])

    more = [engine.start(composed["expert"], name) for name in ("second", "third")]
    engine.publish("expert", first["expert"], *more)

    wait_for_nodes(first["attention"], ["expert", "second", "third"])
    assert answer(engine, first["gateway"]) == alone
    assert len(list(tmp_path.rglob("*.gguf"))) == 1
    assert first["attention"].stop() == 0
    assert not first["gateway"].is_healthy()


@pytest.mark.full
def test_in_compose_a_node_shares_its_memory_with_attention(
    composed, lan, services, tiny, tmp_path
):
    engine = Engine(lan, services, tmp_path, tiny.folder.parent)
    engine.publish("expert", engine.start(composed["expert"], "expert"))
    as_gpu = {"MOESPLIT_BACKEND": "torch", "MOESPLIT_DEVICE_EXPERTS": "100K"}
    container = replace(composed["attention"], variables=composed["attention"].variables | as_gpu)

    attention = engine.start(container, "attention")
    engine.publish("attention", attention)

    wait_until(attention.is_healthy)
    wait_until(lambda: "100% are copied from local" in attention.moesplit("status").stdout)


@pytest.mark.full
def test_the_gateway_follows_attention_to_a_new_address(composed, lan, services, tiny, tmp_path):
    engine = Engine(lan, services, tmp_path, tiny.folder.parent)
    engine.publish("expert", engine.start(composed["expert"], "expert"))
    gateway = engine.start(composed["gateway"], "gateway")
    for name in "old", "new":
        attention = engine.start(composed["attention"], name)
        engine.publish("attention", attention)
        wait_until(attention.is_healthy)
        wait_until(gateway.is_healthy, timeout_s=10)  # grpcio's own pace is a look-up in 30 s
        answer(engine, gateway)
        assert attention.stop() == 0


@pytest.mark.full
def test_kubernetes_serves_over_tls_while_pods_come_and_go(
    objects, pods, lan, services, tiny, tmp_path
):
    engine = Engine(lan, services, tmp_path, tiny.folder.parent, "moesplit.svc.cluster.local")
    on_cpu = pods["attention"].variables | {"MOESPLIT_DEVICE": "cpu"}
    attention = engine.start(replace(pods["attention"], variables=on_cpu), "attention")
    engine.publish("attention", attention)  # in place of its Service's lasting address
    engine.publish("source", attention)
    gateway = engine.start(pods["gateway"], "gateway")
    key = pods["gateway"].variables["MOESPLIT_API_KEY"]

    # Without experts, neither is restarted, and clients are told why.
    wait_until(lambda: engine.passes(attention, "startup") and engine.passes(gateway, "readiness"))
    assert engine.passes(attention, "liveness") and engine.passes(gateway, "liveness")
    assert not engine.passes(attention, "readiness")
    assert ask(engine, gateway, key).status_code == 503

    autoscaler = objects["HorizontalPodAutoscaler", "expert"]["spec"]
    names = [f"expert-{index}" for index in range(autoscaler["minReplicas"])]
    experts = [engine.start(pods["expert"], name) for name in names]
    # A headless Service lists only ready pods, so they must be ready before attention finds them.
    wait_until(
        lambda: all(engine.passes(e, probe) for e in experts for probe in e.container.probes)
    )
    engine.publish("expert", *experts)
    wait_for_nodes(attention, names)
    assert engine.passes(attention, "readiness")
    answer(engine, gateway, key)
    assert ask(engine, gateway, "wrong").status_code == 401
    assert "warning" not in attention.service.log + experts[0].service.log
    busy = autoscaler["metrics"][0]["pods"]["metric"]["name"]
    assert f"\n{busy}_seconds_total " in engine.request(experts[0], "9090/metrics").text

    # A rolling update: the same name and volume at a new address, while DNS still has the old one.
    assert experts.pop().stop() == 0
    answer(engine, gateway, key)
    experts.append(engine.start(pods["expert"], names[-1]))
    wait_until(lambda: engine.passes(experts[-1], "readiness"))
    engine.publish("expert", *experts)
    wait_for_nodes(attention, names)
    answer(engine, gateway, key)
