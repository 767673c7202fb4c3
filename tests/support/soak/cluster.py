"""Two of each service, and the faults that befall them. The first of each is never killed."""

import signal
from contextlib import contextmanager, suppress

import psutil

from moesplit import InferenceClient
from tests.support.fleets import NATIVE, settled
from tests.support.relay import Relay, relay_stream
from tests.support.services import health, wait_until

KINDS = "node", "attention", "gateway"


class Cluster:
    def __init__(self, services, model):
        self._services = services
        self._model = model
        self._relays = {}
        self.members = {}  # by kind and number
        for kind in KINDS:
            for number in range(2):
                self._start(kind, number)
        self.await_mended()

    def address(self, kind, number):
        return self.members[kind, number].address

    def close(self):
        for relay in self._relays.values():
            relay.close()

    def await_mended(self):
        for number in range(2):
            with InferenceClient(self.address("attention", number)) as client:
                wait_until(client.is_serving)
                settled(client, 2)
            wait_until(lambda number=number: health(self.address("gateway", number)) == 200)

    def usage(self):
        """The MB, descriptors and threads of each survivor."""
        processes = {kind: psutil.Process(self.members[kind, 0].process.pid) for kind in KINDS}
        return {
            kind: (each.memory_info().rss >> 20, each.num_fds(), each.num_threads())
            for kind, each in processes.items()
        }

    @contextmanager
    def killed(self, kind, stop=signal.SIGKILL):
        process = self.members[kind, 1].process
        process.send_signal(stop)
        process.wait(60)
        yield
        self._start(kind, 1)

    @contextmanager
    def frozen(self, kind, numbers):
        for number in numbers:
            self.members[kind, number].freeze()
        yield
        for number in numbers:
            self.members[kind, number].thaw()

    @contextmanager
    def slowed(self, kind, number):
        self._relays[kind, number].delay_s = 0.03
        yield
        self._relays[kind, number].delay_s = 0

    @contextmanager
    def without_helpers(self, kind, number):
        for helper in self.members[kind, number].descendants(".py"):
            with suppress(psutil.NoSuchProcess):
                helper.kill()
        yield

    @contextmanager
    def touched(self):
        self._model.touch()
        for member in self.members.values():
            member.process.send_signal(signal.SIGHUP)
        yield

    def _start(self, kind, number):
        services = self._services
        last = self.members.get((kind, number))
        listen = last and last.address
        if (kind, number) in self._relays:
            self._relays[kind, number].close()
        if kind == "node":
            member = services.expert(self._model, "--threads", 1, listen=listen)
            self._relays[kind, number] = relay_stream(member)
        elif kind == "attention":
            nodes = [self.members["node", each] for each in range(2)]
            # The prefix cache is small, so that it is soon full.
            flags = *NATIVE, "--replicas", 2, "--recovery-wait", 2, "--kv-tokens", 4096
            member = services.attention(self._model, nodes, *flags, listen=listen)
            self._relays[kind, number] = Relay(member.address)
        else:
            attention = ",".join(self.address("attention", each) for each in range(2))
            port = listen.rpartition(":")[2] if listen else 0
            member = services.gateway(attention, "--port", port)
        self.members[kind, number] = member
