"""The containers that the files in docker/ describe, as their own tools read them."""

import base64
import json
import os
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from tests.support.programs import output_of, program

DOCKER = Path(__file__).parents[3] / "docker"


@dataclass(frozen=True)
class Container:
    arguments: list[str]
    variables: dict[str, str]
    volumes: dict[str, str]  # by path, a volume's name, or "" for one of this container's own
    grace_s: float
    files: dict[str, bytes] = field(default_factory=dict)  # by path
    probes: dict[str, str] = field(default_factory=dict)  # by kind, as PORT/PATH


def image_variables():
    """Of the stage that both images start from. PATH names files that only an image has."""
    text = (DOCKER / "Dockerfile").read_text().replace("\\\n", " ")
    settings = re.search(r"AS service$.*?^ENV ([^\n]*)", text, re.MULTILINE | re.DOTALL)[1]
    return dict(pair.split("=", 1) for pair in settings.split() if not pair.startswith("PATH="))


def compose_services(*overrides, **variables):
    files = [f"--file={DOCKER / name}" for name in ("compose.yaml", *overrides)]
    variables = {"PATH": os.environ["PATH"], "COMPOSE_DISABLE_ENV_FILE": "1"} | variables
    text = output_of("docker-compose", *files, "config", "--format=json", env=variables)
    return json.loads(text)["services"]


def from_compose(service):
    volumes = {volume["target"]: volume["source"] for volume in service.get("volumes", ())}
    return Container(
        service["command"],
        image_variables() | service["environment"],
        volumes | dict.fromkeys(service["tmpfs"], ""),
        float(service.get("stop_grace_period", "10s").removesuffix("s")),
    )


def kubernetes_objects(folder, model):
    """By kind and name. It follows the manual in a copy: make the secrets, and name the model."""
    program("openssl")
    shutil.copytree(DOCKER / "kubernetes", folder, ignore=shutil.ignore_patterns("secrets"))
    output_of("sh", folder / "make-secrets.sh")
    settings = folder / "kustomization.yaml"
    settings.write_text(re.sub(r"MODEL=\S+", f"MODEL={model}", settings.read_text()))
    objects = yaml.safe_load_all(output_of("kustomize", "build", folder))
    return {(each["kind"], each["metadata"]["name"]): each for each in objects}


def from_kubernetes(objects, kind, name):
    def secret(name):
        return {
            key: base64.b64decode(text) for key, text in objects["Secret", name]["data"].items()
        }

    pod = objects[kind, name]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    variables = {}
    for source in container["envFrom"]:
        if reference := source.get("secretRef"):
            variables |= {key: value.decode() for key, value in secret(reference["name"]).items()}
        else:
            variables |= objects["ConfigMap", source["configMapRef"]["name"]]["data"]
    for entry in container.get("env", ()):
        if reference := entry.get("valueFrom", {}).get("secretKeyRef"):
            variables[entry["name"]] = secret(reference["name"])[reference["key"]].decode()
        else:
            variables[entry["name"]] = entry["value"]

    claims = objects[kind, name]["spec"].get("volumeClaimTemplates", ())
    sources = {claim["metadata"]["name"]: {} for claim in claims}
    sources |= {volume["name"]: volume for volume in pod["volumes"]}
    volumes, files = {}, {}
    for mount in container["volumeMounts"]:
        if reference := sources[mount["name"]].get("secret"):
            contents = secret(reference["secretName"])
            files |= {f"{mount['mountPath']}/{key}": data for key, data in contents.items()}
        else:
            volumes[mount["mountPath"]] = ""

    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    probes = {
        key.removesuffix("Probe"): f"{ports[value['httpGet']['port']]}{value['httpGet']['path']}"
        for key, value in container.items()
        if key.endswith("Probe")
    }
    return Container(
        [re.sub(r"\$\((\w+)\)", lambda match: variables[match[1]], a) for a in container["args"]],
        image_variables() | variables,
        volumes,
        pod["terminationGracePeriodSeconds"],
        files,
        probes,
    )
