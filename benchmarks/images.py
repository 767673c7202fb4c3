"""What images cost: refusing bad ones, encoding good ones beside a stream, and text without any.

The model is `benchmarks.models.qwen qwen35moe`. An encoder of Qwen3.5's shape is made for it.
"""

import argparse
import base64
import io
import struct
import tempfile
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import httpx
import numpy as np
import psutil
from PIL import Image

from benchmarks.models.random_models import Plan, fill_randomly, write_header
from benchmarks.support.services import Server, serving, status_mb, summary
from moesplit.bench.cases import CASES
from moesplit.bench.stopwatch import Stopwatch
from moesplit.weights.projector import QWEN

_BLOCKS, _WIDTH, _INNER, _HIDDEN, _PATCH = 27, 1152, 4304, 2048, 16
_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


def _write_encoder(path: Path) -> None:
    layers = {"mm.0": (4 * _WIDTH, 4 * _WIDTH), "mm.2": (_HIDDEN, 4 * _WIDTH)}
    norms = ["v.post_ln"]
    for block in (f"v.blk.{index}" for index in range(_BLOCKS)):
        layers[f"{block}.attn_qkv"] = 3 * _WIDTH, _WIDTH
        layers[f"{block}.attn_out"] = _WIDTH, _WIDTH
        layers[f"{block}.ffn_up"] = _INNER, _WIDTH
        layers[f"{block}.ffn_down"] = _WIDTH, _INNER
        norms += f"{block}.ln1", f"{block}.ln2"
    patches = _WIDTH, 3, _PATCH, _PATCH
    plan: Plan = {
        "v.patch_embd.weight": ("F32", patches),
        "v.patch_embd.weight.1": ("F32", patches),
        "v.patch_embd.bias": ("F32", (_WIDTH,)),
        "v.position_embd.weight": ("F32", (48 * 48, _WIDTH)),
    }
    for name, shape in layers.items():
        plan |= {f"{name}.weight": ("F16", shape), f"{name}.bias": ("F32", shape[:1])}
    plan |= {f"{name}.{part}": ("F32", (_WIDTH,)) for name in norms for part in ("weight", "bias")}
    keys = {
        "projector_type": QWEN,
        "vision.projection_dim": _HIDDEN,
        "vision.embedding_length": _WIDTH,
        "vision.attention.head_count": 16,
        "vision.patch_size": _PATCH,
        "vision.block_count": _BLOCKS,
        "vision.image_mean": [0.5] * 3,
        "vision.image_std": [0.5] * 3,
    }
    fill_randomly(write_header(path, "clip", keys, plan, (["a"], ["a b"], "qwen35")), plan)


def _noise(width: int, height: int) -> bytes:
    pixels = np.random.default_rng().integers(0, 256, (height, width, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _billion_pixels() -> bytes:
    small = _noise(8, 8)
    header = b"IHDR" + struct.pack(">II", 32_000, 32_000) + small[24:29]
    return small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:]


def _ask(client: httpx.Client, image: bytes, status: int) -> float:
    url = f"data:image/png;base64,{base64.b64encode(image).decode()}"
    message = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
    reply = client.post("/v1/chat/completions", json={"messages": [message], "max_tokens": 1})
    if reply.status_code != status:
        raise SystemExit(reply.text)
    return reply.elapsed.total_seconds()


def _client(server: Server) -> httpx.Client:
    return httpx.Client(base_url=f"http://{server.http}", timeout=600)


def _rss_mb(server: Server) -> float:
    children = psutil.Process(server.pid).children(recursive=True)
    return sum(status_mb(child.pid, "VmRSS") for child in children)


def _refuse(server: Server) -> None:
    cases = {"a billion pixels": _billion_pixels(), "half of 640 KB": _noise(460, 460)[:320_000]}
    with _client(server) as client:
        for name, image in cases.items():
            first_s = _ask(client, image, 400)
            before_mb = _rss_mb(server)
            ms = [1e3 * _ask(client, image, 400) for _ in range(100)]
            growth = f"{_rss_mb(server) - before_mb:.1f} MB more after 100"
            print(f"{name:<17}{summary(ms)} ms; the first {1e3 * first_s:.0f} ms; {growth}")


def _compare_text(servers: dict[str, Server], rounds: int) -> None:
    stopwatches = {name: Stopwatch(server.client) for name, server in servers.items()}
    for case in "prefill", "decode":
        speeds = [
            [each.tokens_per_second(CASES[case]) for each in stopwatches.values()]
            for _ in range(rounds)
        ]
        for name, each in zip(servers, zip(*speeds, strict=True), strict=True):
            print(f"{case:<8}{name:<16}{summary(each)} tokens/s")


def _encode(server: Server, width: int, height: int) -> None:
    with _client(server) as client, ThreadPoolExecutor(1) as pool:
        alone_s = _ask(client, _noise(width, height), 200)
        stream = server.client.generate([300], max_tokens=30_000, temperature=9, ignore_eos=True)
        arrivals = [time.perf_counter() for _ in zip(range(9), stream, strict=False)][-1:]
        beside = pool.submit(_ask, client, _noise(width, height), 200)
        for _ in stream:
            arrivals.append(time.perf_counter())
            if beside.done():
                break
    gaps = np.diff(arrivals)
    print(
        f"{width} x {height}: first token in {alone_s:.1f} s, or {beside.result():.1f} s beside a "
        f"stream, which ran at {1 / gaps.mean():.0f} tokens/s, "
        f"with gaps of {median(gaps):.3f} s and at most {gaps.max():.2f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        _write_encoder(encoder := Path(folder, "mmproj.gguf"))
        (template := Path(folder, "template.jinja")).write_text(_TEMPLATE)
        flags = "--context=32k", "--chat-template", template, "--mmproj"
        with serving(arguments.model, *flags, encoder) as seeing:
            _refuse(seeing)
            for size in (224, 224), (512, 512):
                _encode(seeing, *size)
            with serving(arguments.model, *flags, "off") as blind:
                _compare_text({"after images": seeing, "--mmproj off": blind}, arguments.rounds)


if __name__ == "__main__":
    main()
