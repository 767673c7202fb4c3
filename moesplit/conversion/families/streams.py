"""The residual streams and the clamp that DeepSeek-V4 brought, and GLM-5.3-Flash took over."""

from collections.abc import Iterator
from typing import Any

from moesplit.conversion.plan import Planned, copied
from moesplit.conversion.settings import JsonFile
from moesplit.conversion.shards import Shards

# From transformers' own names to the published ones.
STREAM_RENAMES = {r"\b(attn|ffn)_hc\.": r"hc_\1_", r"hc_head\.hc_": "hc_head_"}


def stream_keys(config: JsonFile, layers: int) -> dict[str, Any]:
    limits = [config.get("swiglu_limit", float, 10.0)] * layers
    return {
        "hyper_connection.count": config.size("hc_mult", 4),
        "hyper_connection.sinkhorn_iterations": config.size("hc_sinkhorn_iters", 20),
        "hyper_connection.epsilon": config.get("hc_eps", float, 1e-6),
        "swiglu_clamp_exp": limits,
        "swiglu_clamp_shexp": limits,
    }


def plan_read(
    source: Shards, config: JsonFile, new: str, old: str, writes: bool
) -> Iterator[Planned]:
    streams = config.size("hc_mult", 4)
    rows = (2 + streams) * streams if writes else streams
    yield copied(
        source, f"{new}_fn.weight", f"{old}_fn", rows, streams * config.size("hidden_size")
    )
    yield copied(source, f"{new}_base.weight", f"{old}_base", rows)
    yield copied(source, f"{new}_scale.weight", f"{old}_scale", 3 if writes else 1)


def plan_block_streams(source: Shards, config: JsonFile, new: str, old: str) -> Iterator[Planned]:
    for half in ("attn", "ffn"):
        yield from plan_read(source, config, f"{new}.hc_{half}", f"{old}.hc_{half}", writes=True)
