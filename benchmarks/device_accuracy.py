"""Mean KL divergence from fp32 transformers, with some or all experts on the attention device."""

import argparse
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from attention_service.backends import choose_device
from attention_service.batch import Limits
from attention_service.memory.expert_memory import ExpertMemory, ExpertSizes
from attention_service.runner.loading import ExpertsWanted, load
from benchmarks.accuracy import GRANITE, PROSE, logits_of, mean_kl, reference_logits
from benchmarks.support.services import one_node
from moesplit._kernels import PAGE_TOKENS
from moesplit.host.tables import print_table
from moesplit.sizes import show_size
from moesplit.v1 import inference_pb2 as pb
from moesplit.weights.checkpoint import Checkpoint

# The share that is cached, and --stream-experts. The first is the nodes alone.
CASES = [(0, "never"), (0, "always"), (0.4, "never"), (0.4, "auto"), (0.4, "always"), (1, "auto")]


@dataclass(frozen=True, slots=True)
class Result:
    share: float
    streaming: str
    kl: float
    status: pb.DeviceExperts


def measure(path: Path, text: str, device_name: str = "cpu") -> list[Result]:
    """On the torch backend, with a real node."""
    ids, reference = reference_logits(GRANITE, text)
    checkpoint = Checkpoint.open_supported(path)
    sizes = ExpertSizes.of(checkpoint)
    limits = Limits(len(ids) // PAGE_TOKENS + 1)
    device = choose_device("torch", device_name, None)
    results: list[Result] = []
    with one_node(checkpoint) as fleet:
        for share, streaming in CASES:
            memory = ExpertMemory.within(sizes, int(share * sizes.total_bytes), streaming)
            wanted = ExpertsWanted(memory, fleet) if results else None
            loaded = load(checkpoint, device, limits, fleet, experts=wanted)
            with closing(loaded.runner) as runner:
                kl = mean_kl(reference, logits_of(runner, limits, ids))
                results.append(Result(share, streaming, kl, loaded.experts_status()))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help=f"a GGUF file of {GRANITE}")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    rows = [
        [
            f"{each.share:.0%}",
            each.streaming,
            f"{each.kl:.5f}",
            f"{each.status.hits:,}",
            show_size(each.status.streamed_bytes),
        ]
        for each in measure(arguments.model, PROSE, arguments.device)
    ]
    print_table(["cached", "streaming", "KL", "hits", "streamed"], rows)


if __name__ == "__main__":
    main()
