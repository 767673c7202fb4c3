"""This machine and its software, as a report of speeds should give them."""

import csv
import platform
import re
import subprocess
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from moesplit.host import system

_PACKAGES = ("moesplit", "torch", "triton", "numpy", "grpcio")
# Our name for each of nvidia-smi's fields.
_GPU_FIELDS = {
    "name": "name",
    "memory": "memory.total",
    "compute_capability": "compute_cap",
    "driver": "driver_version",
    "pcie_generation": "pcie.link.gen.max",
    "pcie_lanes": "pcie.link.width.max",
}
_GPU_QUERY_TIMEOUT_S = 15


def _cpu_name() -> str:
    with suppress(OSError):
        found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        if found:
            return found[1]
    return platform.processor() or platform.machine()


def _gpus() -> list[dict[str, str]]:
    """In nvidia-smi's order and words. Empty if that is missing or fails."""
    fields = ",".join(_GPU_FIELDS.values())
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    try:
        table = subprocess.check_output(command, text=True, timeout=_GPU_QUERY_TIMEOUT_S)
    except (OSError, subprocess.SubprocessError):
        return []
    rows = csv.reader(table.strip().splitlines(), skipinitialspace=True)
    return [dict(zip(_GPU_FIELDS, row, strict=False)) for row in rows]


def hardware() -> dict[str, Any]:
    return {
        "cpu": _cpu_name(),
        "cores": len(system.usable_cores()),
        "numa_nodes": len(system.numa_nodes()) or 1,
        "memory_bytes": system.memory_limit(),
        "gpus": _gpus(),
    }


def versions() -> dict[str, str | None]:
    """None for a package that is not installed."""
    found: dict[str, str | None] = dict.fromkeys(_PACKAGES)
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found | {"python": platform.python_version(), "system": platform.platform()}
