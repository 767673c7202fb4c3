"""Chooses and weighs a token's experts."""

from dataclasses import dataclass

import numpy as np

from attention_service.batch import StepBatch
from attention_service.layers.basic import Linear
from attention_service.layers.loader import Loader
from attention_service.layers.step_context import StepContext
from attention_service.ops import (
    Ops,
    RouterSpec,
    Routing,
    Tensor,
    Weights,
)
from moesplit._kernels import MAX_TOP_K
from moesplit.arrays import Floats
from moesplit.weights.checkpoint import Checkpoint
from moesplit.weights.expert_layers import ExpertLayer
from moesplit.weights.foreign_keys import refusal_of

_ROOT_SOFTPLUS = 4  # as expert_gating_func


@dataclass(frozen=True, slots=True)
class Scoring:
    """How a family's router turns logits into weights."""

    sigmoid: bool = False
    renormalize: bool = True
    scale: float = 1.0
    groups: int = 1
    groups_used: int = 1
    root_softplus: bool = False

    @classmethod
    def read(
        cls, checkpoint: Checkpoint, sigmoid: bool, groups: tuple[int, int] = (1, 1)
    ) -> "Scoring":
        """For families whose files record it. The arguments stand in for missing keys."""
        function = checkpoint.count("expert_gating_func")
        if function not in (0, 1, 2, _ROOT_SOFTPLUS):
            raise checkpoint.error(f"scores its experts with the unknown function {function}")
        if count := checkpoint.count("expert_group_count"):
            groups = count, checkpoint.count("expert_group_used_count") or count
        return cls(
            function == 2 if function else sigmoid,
            checkpoint.get(f"{checkpoint.architecture}.expert_weights_norm", bool, False),
            checkpoint.number("expert_weights_scale", 1.0),
            *groups,
            function == _ROOT_SOFTPLUS,
        )

    def check_against(self, checkpoint: Checkpoint) -> None:
        """Most families have theirs fixed, so a file must not ask for another."""
        prefix = f"{checkpoint.architecture}.expert"
        functions = (0, 2) if self.sigmoid else (0, 1, 3)  # 3 is a softmax over the chosen
        if checkpoint.count("expert_gating_func") not in (
            (_ROOT_SOFTPLUS,) if self.root_softplus else functions
        ):
            raise checkpoint.error(refusal_of(f"{prefix}_gating_func"))
        if checkpoint.get(f"{prefix}_weights_norm", bool, self.renormalize) != self.renormalize:
            raise checkpoint.error(refusal_of(f"{prefix}_weights_norm"))


class ExpertTable:
    """The experts of a layer that looks them up by the token's id."""

    def __init__(self, loader: Loader, name: str, experts: int, top_k: int) -> None:
        tokens = len(loader.checkpoint.get_list("tokenizer.ggml.tokens", str))
        tensor = loader.tensor(name, tokens, top_k)
        ids = tensor.data.view(np.int32) if tensor.type == "I32" else None
        if ids is None or ids.min() < 0 or ids.max() >= experts:
            raise loader.checkpoint.error(f"needs the I32 ids of its {experts} experts in {name}")
        self.width = top_k
        self._ids = ids.astype(np.float32)

    def __call__(self, batch: StepBatch) -> Floats:
        return self._ids[batch.token_ids]


@dataclass(frozen=True, slots=True)
class Router:
    scores: Linear
    rules: Weights
    table: ExpertTable | None

    @classmethod
    def load(cls, loader: Loader, layer: int, scoring: Scoring) -> "Router":
        checkpoint = loader.checkpoint
        groups = scoring.groups
        used = scoring.groups_used
        found = ExpertLayer.find(checkpoint, layer)
        scoring.check_against(checkpoint)
        top_k = checkpoint.size("expert_used_count", layer=layer)
        loader.skip(found.names)
        loader.skip(matrix.name.replace(".weight", ".input_scale") for matrix in found.matrices)
        experts = found.router.shape[0]
        if experts % groups or used > groups:
            raise checkpoint.error(f"cannot keep {used} of {groups} groups of {experts} experts")
        most = min(experts // groups * used, MAX_TOP_K)
        if top_k > most:
            raise checkpoint.error(f"uses {top_k} experts a token; the most is {most}")
        spec = RouterSpec(
            experts,
            top_k,
            scoring.sigmoid,
            loader.optional_vector(f"blk.{layer}.exp_probs_b.bias", experts),
            groups,
            used,
            scoring.renormalize,
            scoring.scale,
            found.weight_scales.floats() if found.weight_scales else None,
            scoring.root_softplus,
        )
        scores = loader.linear(f"blk.{layer}.ffn_gate_inp", experts, loader.hidden)
        table = None
        if layer < checkpoint.count("hash_layer_count"):
            table = ExpertTable(loader, f"blk.{layer}.ffn_gate_tid2eid.weight", experts, top_k)
            loader.host_inputs.append(table)
        return cls(scores, loader.ops.load_router(spec), table)

    def __call__(
        self, ops: Ops, h: Tensor, for_experts: Tensor, context: StepContext
    ) -> tuple[Tensor, Routing]:
        """Chooses by h. Returns what the experts are sent."""
        logits = self.scores.branch(ops, h)
        if not self.table:
            return ops.route(for_experts, logits.values, self.rules, logits.bias)
        ids = context.inputs[self.table]
        if context.outputs_only:
            ids = ops.select_outputs(ids)
        return for_experts, ops.route_as_given(logits.finished(ops), self.rules, ids)
