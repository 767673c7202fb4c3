"""Has an expert node compute one layer for two tokens: exchange.py [ADDR]"""

import os
import sys

import numpy as np

from moesplit import ExpertClient, Security

address = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:50052"

with ExpertClient(address, security=Security(token=os.environ.get("MOESPLIT_TOKEN"))) as node:
    layer = node.describe().layers[0]
    print(f"layer {layer.layer}: {layer.expert_count} experts of width {layer.expert_width}")

    # A router would choose these. -1 leaves a slot empty.
    expert_ids, weights = [[0, 1], [1, -1]], [[0.75, 0.25], [1.0, 0.0]]
    hidden = np.random.default_rng(0).standard_normal((2, layer.hidden_size), np.float32)
    sums = node.exchange(layer.layer, hidden, expert_ids, weights)

for token, row in enumerate(sums):
    print(f"token {token}: {len(row)} values of length {np.linalg.norm(row):.4f}")
