"""Mean KL divergence from fp32 transformers over prose, beside llama.cpp's if that is installed."""

import argparse
from contextlib import closing
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from attention_service.backends.native import NativeBackend
from attention_service.batch import Chunk, Limits, StepBatch
from attention_service.models import load_model
from attention_service.runner.graph_runner import GraphRunner
from benchmarks.support.services import fleet_of
from moesplit._kernels import PAGE_TOKENS
from moesplit.arrays import Floats
from moesplit.config.groups import FleetConfig
from moesplit.host.cpu import Cpu
from moesplit.weights.checkpoint import Checkpoint

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROSE = Path(__file__).with_name("prose.txt").read_text()


def reference_logits(name: str, text: str) -> tuple[list[int], Floats]:
    transformers = import_module("transformers")
    ids: list[int] = transformers.AutoTokenizer.from_pretrained(name).encode(text)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        return ids, model(torch.tensor([ids])).logits[0].numpy()


def logits_of(runner: GraphRunner, limits: Limits, ids: list[int]) -> Floats:
    rows = []
    for start in range(0, len(ids), limits.outputs):
        part = ids[start : start + limits.outputs]
        chunk = Chunk(part, start, range(limits.pages), len(part))
        rows.append(runner.step(StepBatch.pack([chunk])).copy())
    return np.concatenate(rows)


def our_logits(path: Path, ids: list[int], wire: str = "exact", nodes: int = 1) -> Floats:
    """Through the graph runner and a real node, since Generate gives no whole distributions."""
    checkpoint, limits = Checkpoint.open_supported(path), Limits(len(ids) // PAGE_TOKENS + 1)
    backend = NativeBackend(Cpu.start(), limits, checkpoint.size("embedding_length"))
    with (
        fleet_of(checkpoint, [()] * nodes, FleetConfig(wire=wire)) as fleet,
        closing(GraphRunner(load_model(checkpoint, backend.ops), backend, fleet)) as runner,
    ):
        return logits_of(runner, limits, ids)


def llama_cpp_logits(path: Path, ids: list[int]) -> Floats:
    llama = import_module("llama_cpp").Llama
    with closing(llama(str(path), n_ctx=len(ids), logits_all=True, verbose=False)) as model:
        model.eval(ids)
        return np.array(model.scores[: len(ids)])


def mean_kl(reference: Floats, logits: Floats) -> float:
    p, q = (torch.from_numpy(values).double().log_softmax(1) for values in (reference, logits))
    return float((p.exp() * (p - q)).sum(1).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="GGUF files of the reference")
    parser.add_argument("--reference", default=GRANITE)
    arguments = parser.parse_args()
    ids, reference = reference_logits(arguments.reference, PROSE)
    for path in arguments.models:
        ours = mean_kl(reference, our_logits(path, ids))
        line = f"{path.name}: mean KL over {len(ids)} tokens {ours:.5f}"
        if find_spec("llama_cpp"):
            theirs = mean_kl(reference, llama_cpp_logits(path, ids))
            line += f", llama.cpp {theirs:.5f}, ratio {ours / theirs:.3f}"
        for nodes in (1, 3):
            compact = mean_kl(reference, our_logits(path, ids, "compact", nodes))
            line += f"; compact wire, {nodes} node(s), {compact:.5f}"
        print(line)


if __name__ == "__main__":
    main()
