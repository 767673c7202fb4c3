"""The time from starting `moesplit serve` to its first token, and the memory of its processes."""

import argparse
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil

from moesplit.client import InferenceClient
from moesplit.sources import resolve_model
from moesplit.speed import CASES, Stopwatch


def measure(model: str) -> tuple[float, float]:
    """Seconds to the first token, and the PSS in MB after a full step of prefill and a batch."""
    command = [sys.executable, "-m", "moesplit", "serve", model, "--port", "0", "--grpc-port", "0"]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as serve:
        try:
            assert serve.stdout
            ready = (
                re.search(r"at (\S+), and for gRPC at (\S+)\. ", line) for line in serve.stdout
            )
            url, grpc = next(filter(None, ready)).groups()
            body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
            httpx.post(f"{url}/chat/completions", json=body, trust_env=False).raise_for_status()
            seconds = time.perf_counter() - start
            with InferenceClient(grpc) as client:
                for case in ("prefill", "batch32"):
                    Stopwatch(client).tokens_per_second(CASES[case])
            parent = psutil.Process(serve.pid)
            return seconds, sum(
                p.memory_full_info().pss for p in [parent, *parent.children()]
            ) / 1e6
        finally:
            serve.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    model = parser.parse_args().model
    file_mb = Path(resolve_model(model)).stat().st_size / 1e6
    seconds, memory_mb = zip(*(measure(model) for _ in range(5)), strict=True)
    fastest, slowest = min(seconds), max(seconds)
    print(f"first token after {statistics.median(seconds):.2f} s ({fastest:.2f} to {slowest:.2f})")
    print(f"{statistics.median(memory_mb):.0f} MB with the KV pages in use")
    print(f"the file has {file_mb:.0f} MB")


if __name__ == "__main__":
    main()
