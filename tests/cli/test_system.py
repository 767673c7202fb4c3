import math
import os
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from moesplit import InferenceClient
from moesplit.host import system
from moesplit.host.cpu import Cpu
from tests.support.generating import complete
from tests.support.services import wait_until

needs_affinity = pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")


def write_tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 2.5),
        ("0::/", {"cpu.max": "50000 100000"}, 0.5),
        ("0::/a", {"a/cpu.max": "max 100000"}, math.inf),
        (
            "3:cpu,cpuacct:/x\n2:memory:/",
            {"cpu,cpuacct/cpu.cfs_quota_us": "300", "cpu,cpuacct/cpu.cfs_period_us": "100"},
            3,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, math.inf),
    ],
)
def test_the_quota_is_the_tightest_of_the_enclosing_cgroups(groups, files, expected, tmp_path):
    write_tree(tmp_path / "sys/fs/cgroup", files)

    assert system.cpu_quota(write_tree(tmp_path, {"proc/self/cgroup": groups})) == expected


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "5000", "memory.max": "7000"}),
        ("3:cpu:/\n2:memory:/x", {"memory/x/memory.limit_in_bytes": "5000"}),
    ],
)
def test_memory_is_limited_by_the_tightest_cgroup_or_the_machine(groups, files, tmp_path):
    write_tree(tmp_path / "sys/fs/cgroup", files)
    assert system.memory_limit(tmp_path) == psutil.virtual_memory().total

    assert system.memory_limit(write_tree(tmp_path, {"proc/self/cgroup": groups})) == 5000


@needs_affinity
def test_sibling_threads_count_as_one_core(tmp_path, monkeypatch):
    siblings = {0: "0,2", 1: "1,3", 2: "0,2", 3: "1,3"}
    files = {f"cpu{cpu}/topology/thread_siblings_list": text for cpu, text in siblings.items()}
    write_tree(tmp_path / "sys/devices/system/cpu", files)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 2, 3})

    assert system.usable_cores(tmp_path) == [[0, 2], [3]]


@pytest.mark.parametrize(
    ("quota", "threads", "pinned"), [(math.inf, 4, 4), (2.5, 2, 0), (0.2, 1, 0)]
)
def test_the_pool_follows_affinity_and_quota(quota, threads, pinned, monkeypatch):
    monkeypatch.setattr(system, "usable_cores", lambda: [[0]] * 4)
    monkeypatch.setattr(system, "cpu_quota", lambda: quota)

    cpu = Cpu.start()

    assert (cpu.threads, len(cpu.cores)) == (threads, pinned)


def test_a_process_exits_quietly_while_a_thread_is_in_native_code():
    """As a node does that is stopped while it loads."""
    code = """
import sys, threading, time
from moesplit.host.cpu import Cpu

class Slow:
    def __del__(self, sleep=time.sleep):
        sleep(1)  # so that the thread returns while Python is shutting down

def work(cpu):
    while True:
        cpu.native.measure_dots()

threading.Thread(target=work, args=[Cpu.start(1)], daemon=True).start()
time.sleep(0.05)
sys.slow = Slow()
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)

    assert (done.returncode, done.stderr) == (0, "")


@needs_affinity
def test_an_idle_service_sleeps(services, tiny):
    serve, address = services.serve(tiny.gguf, "--threads", 3, "--device", "cpu")
    with InferenceClient(address) as client:
        complete(client, "the", max_tokens=5)
    children = psutil.Process(serve.process.pid).children()

    def all_asleep():
        threads = [thread.id for child in children for thread in child.threads()]
        with suppress(psutil.NoSuchProcess):
            return all(psutil.Process(t).status() == psutil.STATUS_SLEEPING for t in threads)

    wait_until(all_asleep, timeout_s=10)
