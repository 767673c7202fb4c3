"""Runs an attention service whose prediction block is right as often as asked, for one answer.

    python -m benchmarks.support.forced_acceptance TOKENS.json RATE python -m moesplit attention …

The block really runs. Only its choice is then replaced, by the answer's token or by another.
"""

import json
import random
import runpy
import sys
from pathlib import Path

from attention_service.batch import StepBatch
from attention_service.runner.graph_runner import GraphRunner
from moesplit.arrays import Floats


def main() -> None:
    tokens = json.loads(Path(sys.argv[1]).read_text())
    rate = float(sys.argv[2])
    chance = random.Random(0)
    draft = GraphRunner.draft

    def forced(runner: GraphRunner, batch: StepBatch) -> Floats:
        logits = draft(runner, batch)
        for row, position in enumerate(batch.positions):
            right = tokens[min(position + 1, len(tokens) - 1)]
            logits[row, right] = 1e30 if chance.random() < rate else -1e30
        return logits

    GraphRunner.draft = forced  # type: ignore[method-assign, assignment]
    sys.argv = sys.argv[5:]
    runpy.run_module("moesplit", run_name="__main__")


if __name__ == "__main__":
    main()
