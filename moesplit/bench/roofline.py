"""How near a speed comes to this machine's memory bandwidth and int8 peak."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import median

from moesplit.bench.cases import Case
from moesplit.host.cpu import Cpu
from moesplit.weights.checkpoint import Checkpoint

_PROBE_BYTES_PER_THREAD, _LEAST_PROBE_BYTES = 32 << 20, 512 << 20  # well beyond the caches


@dataclass(frozen=True, slots=True)
class Roofline:
    bytes_per_s: float
    ops_per_s: float  # of int8, a multiply-add being two

    @classmethod
    def measure(cls, cpu: Cpu) -> "Roofline":
        size = max(_LEAST_PROBE_BYTES, _PROBE_BYTES_PER_THREAD * cpu.threads)
        # On a thread of its own, because pinning this one would also pin its child processes.
        with ThreadPoolExecutor(1, initializer=cpu.adopt_thread) as caller:
            reads = caller.submit(cpu.native.measure_reads, size)
            return cls(reads.result(), caller.submit(cpu.native.measure_dots).result())

    @classmethod
    def median(cls, rounds: Sequence["Roofline"]) -> "Roofline":
        return cls(median(c.bytes_per_s for c in rounds), median(c.ops_per_s for c in rounds))

    def __str__(self) -> str:
        return (
            f"{self.bytes_per_s / 1e9:.1f} GB/s of reads, {self.ops_per_s / 1e9:.0f} GOP/s of int8"
        )


class Workload:
    """The least that a model's matrices ask of a case. Attention over the KV cache is left out."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        share = checkpoint.top_k / checkpoint.size("expert_count")
        head = "output.weight" if "output.weight" in checkpoint.tensors else "token_embd.weight"
        # In the last layer, prompt tokens that need no logits get no further than attention.
        last = f"blk.{checkpoint.layers[-1]}."
        blocks = tuple(f"blk.{layer}." for layer in checkpoint.layers)
        self.prompt_ops = self.decode_ops = self.decode_bytes = 0.0
        self.expert_prompt_ops = self.expert_decode_bytes = 0.0  # the routed experts' part
        for name, tensor in checkpoint.tensors.items():
            if (
                len(tensor.shape) == 1
                or tensor.type == "I32"
                or not (name == head or name.startswith(blocks))
            ):
                continue
            is_routed = "_exps." in name
            used = share if is_routed else 1
            ops = 2 * math.prod(tensor.shape) * used
            self.decode_ops += ops
            self.decode_bytes += tensor.data.nbytes * used
            self.expert_decode_bytes += tensor.data.nbytes * used * is_routed
            if name != head and not name.startswith((f"{last}ffn", f"{last}attn_output")):
                self.prompt_ops += ops
                self.expert_prompt_ops += ops * is_routed

    def shares(self, case: Case, tokens_per_s: float, roofline: Roofline) -> str:
        """What several tokens read together depends on their routing, and is not given."""
        ops = self.decode_ops if case.steps else self.prompt_ops
        text = f"{ops * tokens_per_s / roofline.ops_per_s:4.0%} of int8 peak"
        if case.steps and case.sequences == 1:
            text += f", {self.decode_bytes * tokens_per_s / roofline.bytes_per_s:.0%} of bandwidth"
        return text
