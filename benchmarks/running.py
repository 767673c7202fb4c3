"""Starts the services that a benchmark measures."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from attention_service.fleet import Fleet
from moesplit.address import LOOPBACK, Address
from moesplit.checkpoint import Checkpoint
from moesplit.client import InferenceClient
from moesplit.supervisor import Supervisor


@contextmanager
def all_services(model: Path) -> Iterator[InferenceClient]:
    supervisor = Supervisor(Address(LOOPBACK), Address(LOOPBACK))
    with (
        supervisor.running(str(model), {"device": "cpu"}),
        InferenceClient(str(supervisor.grpc)) as client,
    ):
        yield client


@contextmanager
def one_node(checkpoint: Checkpoint) -> Iterator[Fleet]:
    """An expert node on a unix socket, for a benchmark that plays the attention service."""
    with tempfile.TemporaryDirectory() as folder:
        address = Address(path=f"{folder}/node")
        command = ["-m", "moesplit", "expert", str(checkpoint.path), "--listen", str(address)]
        with subprocess.Popen([sys.executable, *command]) as node:
            try:
                with closing(Fleet(checkpoint, [address])) as fleet:
                    fleet.connect()
                    yield fleet
            finally:
                node.terminate()
