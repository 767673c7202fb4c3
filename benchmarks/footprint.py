"""The time from starting `moesplit serve` to its first token, and the memory of its processes."""

import argparse
import time
from statistics import median

import httpx
import psutil

from benchmarks.support.services import serving, status_mb
from moesplit.bench.cases import CASES
from moesplit.bench.stopwatch import Stopwatch
from moesplit.hub.resolve import resolve_model
from moesplit.weights.checkpoint import Checkpoint


def measure(model: str) -> dict[str, float]:
    started_at = time.perf_counter()
    with serving(model) as server:
        url = f"http://{server.http}/v1/chat/completions"
        body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
        httpx.post(url, json=body, trust_env=False).raise_for_status()
        figures = {"s to the first token": time.perf_counter() - started_at}

        parent = psutil.Process(server.pid)
        node = next(child for child in parent.children() if "expert" in child.cmdline())
        figures["MB in the node once loaded (RSS)"] = status_mb(node.pid, "VmRSS")
        figures["MB in the node at its peak while loading"] = status_mb(node.pid, "VmHWM")
        for case in ("prefill", "batch32"):
            Stopwatch(server.client).tokens_per_second(CASES[case])
        total = sum(each.memory_full_info().pss for each in [parent, *parent.children()])
        return figures | {"MB in all processes after use, KV pages included (PSS)": total / 1e6}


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
