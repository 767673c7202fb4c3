"""The attention service's peak memory beyond its KV cache, for prompts of two lengths."""

import argparse
import random
import tempfile
from pathlib import Path

from attention_service.models import check_model
from benchmarks.support.rewrite import rewrite
from benchmarks.support.services import await_warm, service, status_mb
from moesplit.client import InferenceClient
from moesplit.weights.checkpoint import Checkpoint

_LAYERS = 2


def _first_layers(model: Path, target: Path) -> Path:
    checkpoint = Checkpoint(model)
    later = tuple(f"blk.{layer}." for layer in checkpoint.layers[_LAYERS:])
    dropped = dict.fromkeys(name for name in checkpoint.tensors if name.startswith(later))
    return rewrite(model, target, {f"{checkpoint.architecture}.block_count": _LAYERS}, dropped)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help=f"its first {_LAYERS} layers are used")
    with tempfile.TemporaryDirectory() as folder:
        model = _first_layers(parser.parse_args().model, Path(folder, "short.gguf"))
        footprint = check_model(Checkpoint(model))
        for kv_type, tokens in ("f16", 4_000), ("f16", 40_000), ("q8", 40_000):
            flags = "--device", "cpu", "--kv-type", kv_type
            with (
                service(["expert", model]) as node,
                service(["attention", model, "--experts", node.address, *flags]) as attention,
                InferenceClient(str(attention.address)) as client,
            ):
                await_warm(client, 1)
                list(client.generate(random.choices(range(1000), k=tokens), max_tokens=8))
                peak, cache = (
                    status_mb(attention.popen.pid, "VmHWM"),
                    tokens * footprint.token_bytes(kv_type) / 1e6,
                )
                print(
                    f"{tokens} tokens, {kv_type}: {cache:.0f} MB of cache, {peak - cache:.0f} else"
                )


if __name__ == "__main__":
    main()
