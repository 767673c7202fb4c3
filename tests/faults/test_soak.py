"""Mixed requests, while every kind of process is killed, frozen, slowed and sent rubbish."""

import math
import operator
import random
import shutil
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest

from moesplit.net.http2.frames import PREFACE
from tests.support.marks import long
from tests.support.soak import traffic
from tests.support.soak.cluster import KINDS, Cluster
from tests.support.soak.traffic import VARIANTS, Client, Cut, Refused

REQUESTS = "completion", "stream", "constrained", "large", "tokenize", "bad_body", "hang_up"
NOTICE_S = 5  # a frozen node takes 2.4 s to notice, and a frozen attention service 4
RETURN_S = 3


@dataclass
class Fault:
    name: str
    kind: str
    numbers: tuple[int, ...]
    start: float = math.inf
    end: float = math.inf
    mended: float = math.inf

    @property
    def is_outage(self):
        return self.name == "freeze" and len(self.numbers) == 2 and self.kind != "gateway"

    def apply(self, cluster):
        return {
            "kill": lambda: cluster.killed(self.kind),
            "drain": lambda: cluster.killed(self.kind, signal.SIGTERM),
            "freeze": lambda: cluster.frozen(self.kind, self.numbers),
            "slow": lambda: cluster.slowed(self.kind, *self.numbers),
            "helpers": lambda: cluster.without_helpers(self.kind, *self.numbers),
            "touch": cluster.touched,
        }[self.name]()

    def excuses(self, request, number, error):
        """One node's trouble, a slow link, a touch and a gateway's helpers cost no request."""
        if self.kind == "gateway":
            return self.name in ("kill", "drain") and number == 1 and request != "grpc"
        if self.name == "helpers":
            return request == "constrained" and isinstance(error, Refused)
        is_away = self.kind == "attention" and self.name in ("kill", "drain", "freeze")
        return (is_away or self.is_outage) and isinstance(error, Refused)


def all_faults():
    faults = [Fault(name, kind, (1,)) for name in ("kill", "drain") for kind in KINDS]
    faults += [Fault("freeze", kind, each) for kind in KINDS for each in [(0,), (1,), (0, 1)]]
    faults += [Fault("slow", kind, (each,)) for kind in KINDS[:2] for each in range(2)]
    return [*faults, *(Fault("helpers", kind, (0,)) for kind in KINDS[1:]), Fault("touch", "", ())]


class Soak:
    def __init__(self, cluster):
        self.cluster = cluster
        self.faults = []
        self.counts = Counter()
        self.errors = []
        self.samples = []  # of health
        with closing(Client()) as client:
            self._expected = {
                (request, variant): self._ask(client, request, 0, variant)
                for request in (*REQUESTS, "grpc")
                for variant in range(VARIANTS)
            }

    def run(self, faults, chance, longest_s):
        done = threading.Event()
        with ThreadPoolExecutor(6) as pool:
            futures = [pool.submit(self._send, done, chance.random()) for _ in range(4)]
            futures += [pool.submit(self._watch_health, done, number) for number in range(2)]
            try:
                for fault in faults:
                    self._inflict(fault, chance, longest_s)
            finally:
                done.set()
                for member in self.cluster.members.values():
                    member.thaw()
            for future in futures:
                future.result()

    def _inflict(self, fault, chance, longest_s):
        self.faults.append(fault)
        fault.start = time.monotonic()
        with fault.apply(self.cluster):
            time.sleep(chance.uniform(NOTICE_S + 1 if fault.is_outage else 0, longest_s))
            fault.end = time.monotonic()
        self.cluster.await_mended()
        fault.mended = time.monotonic()
        for kind in KINDS[:2]:
            rubbish = chance.choice([b"", PREFACE]) + chance.randbytes(200)
            traffic.noise(self.cluster.address(kind, chance.randrange(2)), rubbish)
        time.sleep(chance.uniform(0, longest_s / 3))

    def _ask(self, client, request, number, variant):
        if request == "grpc":
            return traffic.over_grpc(self.cluster.address("attention", number), variant)
        return getattr(client, request)(self.cluster.address("gateway", number), variant)

    def _send(self, done, seed):
        chance = random.Random(seed)
        with closing(Client()) as client:
            while not done.wait(0.05):
                request, variant = chance.choice(list(self._expected))
                number = chance.randrange(2)
                start = time.monotonic()
                try:
                    answer = self._ask(client, request, number, variant)
                except (Refused, Cut) as error:
                    self.errors.append((start, time.monotonic(), request, number, error))
                else:
                    assert answer == self._expected[request, variant]
                    self.counts[request] += 1

    def _watch_health(self, done, number):
        url = f"{self.cluster.address('gateway', number)}/health"
        with httpx.Client(trust_env=False, timeout=60) as http:
            while not done.wait(0.2):
                start = time.monotonic()
                try:
                    status = http.get(url).status_code
                except httpx.TransportError:
                    status = None
                self.samples.append((start, time.monotonic(), number, status))

    def during(self, start, end):
        return [f for f in self.faults if f.start <= end and start <= f.mended + RETURN_S]

    def right_statuses(self, start, end, number):
        right = {200}
        for fault in self.during(start, end):
            if fault.is_outage and fault.start + NOTICE_S < start and end < fault.end:
                return {503}
            if fault.is_outage:
                right.add(503)
            if fault.kind == "gateway" and fault.name in ("kill", "drain") and number == 1:
                right |= {None, 503}
        return right


@pytest.mark.timeout(2400)
@pytest.mark.parametrize("minutes", [0, long(20)])
def test_every_request_ends_rightly_and_nothing_grows(minutes, services, tiny, tmp_path):
    chance = random.Random(minutes)
    usages = []
    with closing(Cluster(services, Path(shutil.copy(tiny.gguf, tmp_path)))) as cluster:
        soak = Soak(cluster)
        deadline = time.monotonic() + 60 * minutes
        if not minutes:
            soak.run([Fault("kill", kind, (1,)) for kind in KINDS[:2]], chance, longest_s=0.5)
        while time.monotonic() < deadline:
            faults = all_faults()
            soak.run(chance.sample(faults, len(faults)), chance, longest_s=14)
            time.sleep(5)  # for what is closing to close
            usages.append(cluster.usage())

    print("Faults:", dict(Counter(f"{fault.name} {fault.kind}" for fault in soak.faults)))
    print("Right answers:", soak.counts.total(), dict(soak.counts))
    print("Errors:", dict(Counter(type(error).__name__ for *_, error in soak.errors)))
    print("Health:", dict(Counter(status for *_, status in soak.samples)))
    print("MB, descriptors and threads after each round:", *usages, sep="\n")
    unexcused = [
        (request, error, soak.during(start, end))
        for start, end, request, number, error in soak.errors
        if not any(fault.excuses(request, number, error) for fault in soak.during(start, end))
    ]
    assert unexcused == []
    wrong = [
        (status, number, start, soak.during(start, end))
        for start, end, number, status in soak.samples
        if status not in soak.right_statuses(start, end, number)
    ]
    assert wrong == []
    assert soak.counts.total() > 2 * sum(isinstance(e, Refused) for *_, e in soak.errors)
    # Each of a service's threads has a heap, which keeps what its largest request needed.
    for kind in KINDS if usages else ():
        growth = [
            last - early for early, last in zip(usages[1][kind], usages[-1][kind], strict=True)
        ]
        assert all(map(operator.le, growth, (32, 8, 8))), (kind, growth)
