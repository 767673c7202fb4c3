"""The time from starting `moesplit serve` to its first token, and the memory of its processes."""

import argparse
import re
import subprocess
import sys
import time
from statistics import median

import httpx
import psutil

from benchmarks.support.services import status_mb
from moesplit.bench.cases import CASES
from moesplit.bench.stopwatch import Stopwatch
from moesplit.client import InferenceClient
from moesplit.hub.resolve import resolve_model
from moesplit.weights.checkpoint import Checkpoint

_READY = re.compile(r"at (\S+), and for gRPC at (\S+)\. ")


def measure(model: str) -> dict[str, float]:
    command = [sys.executable, "-m", "moesplit", "serve", model, "--port", "0", "--grpc-port", "0"]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as serve:
        try:
            assert serve.stdout
            url, grpc = next(filter(None, map(_READY.search, serve.stdout))).groups()
            body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
            httpx.post(f"{url}/chat/completions", json=body, trust_env=False).raise_for_status()
            figures = {"s to the first token": time.perf_counter() - start}

            parent = psutil.Process(serve.pid)
            node = next(child for child in parent.children() if "expert" in child.cmdline())
            figures["MB in the node once loaded (RSS)"] = status_mb(node.pid, "VmRSS")
            figures["MB in the node at its peak while loading"] = status_mb(node.pid, "VmHWM")
            with InferenceClient(grpc) as client:
                for case in ("prefill", "batch32"):
                    Stopwatch(client).tokens_per_second(CASES[case])
            total = sum(each.memory_full_info().pss for each in [parent, *parent.children()])
            return figures | {"MB in all processes after use, KV pages included (PSS)": total / 1e6}
        finally:
            serve.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    model = parser.parse_args().model
    rounds = [measure(model) for _ in range(5)]
    for name in rounds[0]:
        values = [figures[name] for figures in rounds]
        print(f"{median(values):8.1f} {name} ({min(values):.1f} to {max(values):.1f})")
    path = resolve_model(model)
    experts = sum(t.data.nbytes for t in Checkpoint(path).tensors.values() if len(t.shape) == 3)
    print(f"The file has {path.stat().st_size / 1e6:.0f} MB, {experts / 1e6:.0f} of them experts.")


if __name__ == "__main__":
    main()
