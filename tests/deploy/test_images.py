"""Builds the Dockerfile with buildah, in a chroot, on a Debian root that debootstrap makes."""

import functools
import json
import os
import shutil
import ssl
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.deploy.deployments import DOCKER
from tests.support.deploy.lan import new_lan
from tests.support.programs import output_of, program
from tests.support.services import wait_until

pytestmark = [pytest.mark.full, pytest.mark.timeout(1800)]

BASE = "localhost/base"
ASK = """
import json, urllib.request as http
body = json.dumps({"prompt": "the cat", "max_tokens": 4}).encode()
headers = {"Content-Type": "application/json"}
print(http.urlopen(http.Request("http://127.0.0.1:8000/v1/completions", body, headers)).status)
"""
# What Triton does at its first launch: it compiles a Python extension into its cache, and loads it.
COMPILE = """
from triton.runtime.build import compile_module_from_src
source = '''#include <Python.h>
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "probe"};
PyMODINIT_FUNC PyInit_probe(void) { return PyModule_Create(&module); }'''
print(compile_module_from_src(source, "probe").__file__)
"""


@dataclass(frozen=True)
class Image:
    root: Path
    settings: dict

    @property
    def wrapper(self):
        """Runs a command as the image's user, with its variables, on its root made read-only."""
        user, group = self.settings["User"].split(":")
        return (
            *(program("bwrap"), "--die-with-parent", "--unshare-pid", "--clearenv"),
            *("--ro-bind", self.root, "/", "--bind", self.root / "data", "/data"),
            *("--dev", "/dev", "--proc", "/proc", "--perms", "1777", "--tmpfs", "/tmp"),
            *("--chdir", self.settings["WorkingDir"]),
            *("/usr/bin/setpriv", f"--reuid={user}", f"--regid={group}", "--clear-groups"),
            *("/usr/bin/env", *self.settings["Env"]),
        )


class Builder:
    def __init__(self, folder):
        storage = "--root", folder / "storage", "--runroot", folder / "run"
        self.buildah = functools.partial(output_of, "buildah", *storage, "--storage-driver=overlay")

    def add_base(self, root):
        """It trusts what this machine does, which may reach PyPI through a proxy."""
        output_of("debootstrap", "--variant=minbase", "bookworm", root)
        base = self.buildah("from", "scratch").strip()
        self.buildah("copy", base, root, "/")
        self.buildah("copy", base, Path(ssl.get_default_verify_paths().cafile).resolve(), "/ca.pem")
        self.buildah("config", "--env=PIP_CERT=/ca.pem", "--env=PATH=/usr/sbin:/usr/bin", base)
        self.buildah("commit", "--rm", "--format=docker", base, BASE)

    def build(self, target, *options):
        image = f"localhost/{target}"
        self.buildah(
            *("build", "--isolation=chroot", "--format=docker", "--layers", "--pull-never"),
            *(f"--build-arg=BASE={BASE}", f"--target={target}", f"--tag={image}", *options),
            *("--file", DOCKER / "Dockerfile", DOCKER.parent),
        )
        settings = json.loads(self.buildah("inspect", "--type=image", image))["Docker"]["config"]
        container = self.buildah("from", "--pull-never", image).strip()
        return Image(Path(self.buildah("mount", container).strip()), settings)


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    if os.geteuid():
        pytest.skip("needs root, for debootstrap")
    for name in "buildah", "debootstrap", "bwrap":
        program(name)
    folder = tmp_path_factory.mktemp("images")
    builder = Builder(folder)
    try:
        builder.add_base(folder / "debian")
        yield builder
    finally:
        builder.buildah("rm", "--all")
        builder.buildah("rmi", "--all", "--force")


def test_the_cpu_image_serves_without_root_and_says_when_it_is_healthy(builder, tiny):
    image = builder.build("cpu")
    shutil.copytree(tiny.folder, image.root / "model")
    (image.root / "model/model.safetensors").chmod(0o644)
    with new_lan() as lan:
        inside = *lan.switch.wrapper, *image.wrapper

        def health():
            check = image.settings["Healthcheck"]["Test"][1:]
            return subprocess.run([*inside, *check], capture_output=True).returncode

        assert output_of(*inside, "id", "-u") == "10001\n"
        assert not output_of(*inside, "sh", "-c", "command -v cc pip || true")
        assert int(output_of("du", "-sm", image.root).split()[0]) < 600
        assert health() == 1
        with subprocess.Popen(
            [*inside, *image.settings["Entrypoint"], "serve", "/model"]
        ) as server:
            try:
                wait_until(lambda: server.poll() is not None or health() == 0)
                assert output_of(*inside, "python", "-c", ASK) == "200\n"
            finally:
                server.terminate()


def test_the_cuda_image_has_what_triton_needs_at_run_time(builder):
    """With torch for the CPU, since CUDA's libraries are gigabytes."""
    wheels = Path(os.environ.get("PIP_FIND_LINKS") or "/nowhere").glob("torch-*+cpu-cp311-*.whl")
    if not (wheel := next(wheels, None)):
        pytest.skip("needs a CPU wheel of torch for Python 3.11 in the folder PIP_FIND_LINKS")
    torch = f"/torch/{wheel.name}"
    mount = f"--volume={wheel.resolve()}:{torch}:ro"
    inside = builder.build("cuda", f"--build-arg=TORCH={torch}", mount).wrapper

    assert output_of(*inside, "id", "-u") == "10001\n"
    assert output_of(*inside, "python", "-c", COMPILE).startswith("/data/")
    output_of(*inside, "python", "-c", "import attention_service.backends.triton.ops")
