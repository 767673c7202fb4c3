"""Real moesplit processes on loopback."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from moesplit import InferenceClient

COMMAND = [sys.executable, "-m", "moesplit"]


def environment(**variables):
    """Without the settings of whoever runs the tests."""
    kept = {
        k: v for k, v in os.environ.items() if not k.startswith(("MOESPLIT_", "TRITON_INTERPRET"))
    }
    return kept | {name: str(value) for name, value in variables.items()}


def run(*arguments, input=None, **variables):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        input=input,
        capture_output=True,
        text=True,
        env=environment(**variables),
        timeout=120,
    )


def patched(*statements):
    """A wrapper that runs these in the service's process before it starts."""
    start = (
        "import sys",
        "from moesplit.cli.main import main",
        "del sys.argv[:3]",
        "sys.exit(main())",
    )
    return [sys.executable, "-c", "\n".join([*statements, *start])]


def wait_until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


def health(url):
    try:
        return httpx.get(f"{url}/health", trust_env=False).status_code
    except httpx.TransportError:
        return None


@dataclass
class Service:
    process: subprocess.Popen
    log_path: Path
    address: str = ""

    @property
    def log(self):
        return self.log_path.read_text()

    @property
    def probes(self):
        return self.wait_for_log(r"metrics are at (\S+)")[1]

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WNOWAIT)  # for all of its threads

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def descendants(self, word):
        """Those that are running, and have it in their command."""
        found = []
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if any(part.endswith(word) for part in child.cmdline()):
                    found.append(child)
        return found

    def metrics(self):
        """By name, summed over the labels."""
        totals = Counter()
        for family in text_string_to_metric_families(
            httpx.get(f"{self.probes}/metrics", trust_env=False).text
        ):
            for sample in family.samples:
                totals[sample.name] += sample.value
        return dict(totals)

    def wait_for_log(self, pattern):
        def found():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not ended, self.log
            return match

        return wait_until(found)


class Services:
    """Starts processes, and at the end stops them and checks that none printed a traceback."""

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory(prefix="ms")  # sockets need short paths
        self.folder = Path(self._folder.name)
        self._started = []
        return self

    def __exit__(self, *exception):
        for service in self._started:
            service.process.kill()
            service.process.wait()
        logs = [service.log for service in self._started]
        self._folder.cleanup()
        for log in logs:
            assert "Traceback" not in log, log

    def socket(self):
        return f"unix:{self.folder}/{len(self._started)}.sock"

    def start(self, *arguments, wrapper=(), **variables):
        log_path = self.folder / f"{len(self._started)}.log"
        with log_path.open("w") as log:
            process = subprocess.Popen(
                [*wrapper, *COMMAND, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment(**variables),
                process_group=0,
            )
        self._started.append(Service(process, log_path))
        return self._started[-1]

    def listening(self, service):
        service.address = service.wait_for_log(r"listening on (\S+?):?\s")[1]
        return service

    def expert(self, model, *flags, listen=None, **options):
        arguments = "expert", model, "--listen", listen or self.socket(), *flags
        return self.listening(self.start(*arguments, **options))

    def experts(self, model, *flags_of_each):
        """Starts them side by side, on one thread each."""
        common = "--threads", 1
        started = [
            self.start("expert", model, "--listen", self.socket(), *common, *flags)
            for flags in flags_of_each
        ]
        return list(map(self.listening, started))

    def attention(self, model, experts, *flags, listen=None, wait=True, security=None, **variables):
        nodes = ",".join(getattr(expert, "address", expert) for expert in experts)
        listen = listen or self.socket()
        arguments = "attention", model, "--listen", listen, "--experts", nodes, *flags
        service = self.listening(self.start(*arguments, **variables))
        with InferenceClient(service.address, security=security) as client:
            wait_until(lambda: not wait or client.is_serving())
        return service

    def gateway(self, attention, *flags, **options):
        arguments = "gateway", "--attention", attention, "--port", 0, *flags
        service = self.listening(self.start(*arguments, **options))
        wait_until(lambda: health(service.address))
        return service

    def serve(self, model, *flags, **variables):
        """Returns the process, with the gateway's URL as its address, and the gRPC address."""
        service = self.start("serve", model, "--port", 0, "--grpc-port", 0, *flags, **variables)
        match = service.wait_for_log(r"ready at (\S+)/v1, and for gRPC at (\S+)\. ")
        service.address = match[1]
        return service, match[2]
