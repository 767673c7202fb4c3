"""Runs a container's command without an engine, on this machine's Python in place of an image's.

Each has its own network, host name and processes, a read-only root, and only its own variables.
"""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from benchmarks.support.network import Host
from tests.support.deploy.deployments import DOCKER, Container
from tests.support.programs import program
from tests.support.services import COMMAND, Service

_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/etc", "/sys")


@dataclass(frozen=True)
class Running:
    container: Container
    host: Host
    service: Service
    wrapper: list[str]

    def execute(self, *command):
        return subprocess.run([*self.wrapper, *command], capture_output=True, text=True, timeout=60)

    def moesplit(self, *arguments):
        return self.execute(*COMMAND, *arguments)

    def is_healthy(self):
        """By the images' own check."""
        assert self.service.process.poll() is None, self.service.log
        return self.execute(sys.executable, "-I", DOCKER / "health.py").returncode == 0

    def stop(self):
        """Returns the exit status after a SIGTERM, which must come within the grace period."""
        psutil.Process(self.service.process.pid).children()[0].terminate()
        return self.service.process.wait(self.container.grace_s)


class Engine:
    def __init__(self, lan, services, folder, models, domain=""):
        """`models` is mounted on /models. `domain` is the one that short names are looked up in."""
        self.lan, self._services, self.folder, self._models = lan, services, folder, models
        self._domain = domain
        search = f"search {domain}\noptions ndots:5\n" if domain else ""
        (folder / "resolv.conf").write_text(f"nameserver {lan.switch.address}\n{search}")

    def start(self, container, host_name):
        host = self.lan.add_host()
        wrapper = [*host.wrapper, program("bwrap"), "--die-with-parent", "--cap-drop", "ALL"]
        wrapper += ["--unshare-pid", "--as-pid-1", "--unshare-uts", "--hostname", host_name]
        wrapper += ["--proc", "/proc", "--dev", "/dev", *self._mounts(container, host_name)]
        wrapper += ["--remount-ro", "/", "--chdir", "/", "--clearenv"]
        for variable in container.variables.items():
            wrapper += ["--setenv", *variable]
        service = self._services.start(*container.arguments, wrapper=wrapper)
        return Running(container, host, service, wrapper)

    def publish(self, name, *members):
        full_name = f"{name}.{self._domain}".rstrip(".")
        self.lan.names[full_name] = [member.host.address for member in members]

    def request(self, running, target, method="GET", **options):
        """`target` is PORT/PATH. Returns None while nothing listens there."""
        assert running.service.process.poll() is None, running.service.log
        url = f"http://{running.host.address}:{target}"
        try:
            return self.lan.call(httpx.request, method, url, trust_env=False, timeout=60, **options)
        except httpx.ConnectError:
            return None

    def passes(self, running, probe):
        reply = self.request(running, running.container.probes[probe])
        return reply is not None and reply.is_success

    def _mounts(self, container, host_name):
        mounts = []
        for path, name in container.volumes.items():
            volume = self.folder / (name or f"{host_name}{path}")
            volume.mkdir(parents=True, exist_ok=True)
            mounts += ["--bind", volume, path]
        for path in sorted({*_SYSTEM, sys.base_prefix, sys.prefix, str(DOCKER.parent), *sys.path}):
            mounts += ["--ro-bind-try", path, path] if Path(path).is_absolute() else []
        for path, data in container.files.items():
            (file := self.folder / f"{host_name}-{Path(path).name}").write_bytes(data)
            mounts += ["--ro-bind", file, path]
        mounts += ["--ro-bind", self.folder / "resolv.conf", Path("/etc/resolv.conf").resolve()]
        return [*mounts, "--ro-bind", self._models, "/models"]
