"""What lies between two branches: it takes the last one's result, and gives the next its input."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from attention_service.layers.loader import Loader
from attention_service.layers.step_context import StepContext
from attention_service.ops import Norm, Ops, Tensor, Update

# The residual streams, and then whatever one junction leaves for the next.
Carried: TypeAlias = list[Tensor]


class Junction(Protocol):
    def __call__(
        self,
        ops: Ops,
        carried: Carried,
        update: Update | None,
        norms: Sequence[Norm],
        context: StepContext,
    ) -> tuple[Carried, list[Tensor]]:
        """Gives the next input through each of the norms, or as it is if there are none.

        The first of a model has no update.
        """


def through(ops: Ops, h: Tensor, norms: Sequence[Norm]) -> list[Tensor]:
    return [norm(ops, h) for norm in norms] or [h]


@dataclass(frozen=True, slots=True)
class Sum:
    """The usual single stream."""

    scale: float = 1.0  # on the update
    stream_scale: float = 1.0  # on the sum

    def __call__(
        self,
        ops: Ops,
        carried: Carried,
        update: Update | None,
        norms: Sequence[Norm],
        context: StepContext,
    ) -> tuple[Carried, list[Tensor]]:
        [x] = carried
        if update is None:
            return carried, through(ops, x, norms)
        x, inputs = ops.add_norm(x, update, norms, self.scale, self.stream_scale)
        return [x], inputs


@dataclass(frozen=True, slots=True)
class SavedResiduals:
    """A branch reads a softmax mix of the current residual and those that some layers saved."""

    scores: Norm
    hidden: int
    saved: int  # so far
    saves: bool  # the current one, which then starts again from the branch's result
    has_restarted: bool  # the junction before this one saved it

    @classmethod
    def load_all(cls, loader: Loader, period: int) -> list["SavedResiduals"]:
        names = [
            (f"blk.{layer}.{half}", half == "attn" and layer % period == 0)
            for layer in loader.checkpoint.layers
            for half in ("attn", "ffn")
        ]
        junctions = []
        saved = 0
        has_restarted = False
        for name, saves in [*names, ("output", False)]:
            scores = loader.norm(f"{name}_res_score", loader.hidden)
            junctions.append(cls(scores, loader.hidden, saved, saves, has_restarted))
            saved += saves
            has_restarted = saves
        return junctions

    def __call__(
        self,
        ops: Ops,
        carried: Carried,
        update: Update | None,
        norms: Sequence[Norm],
        context: StepContext,
    ) -> tuple[Carried, list[Tensor]]:
        x, *saved = carried
        if update:
            x = update.finished(ops) if self.has_restarted else update.added_to(ops, x, 1.0, 1.0)
        h = candidates = x
        if saved:
            candidates = ops.join(*saved, x)
            logits = ops.dots(self.scores(ops, candidates), None, self.hidden)
            h = ops.mix(candidates, ops.apply("softmax", logits), self.saved + 1)
        return [x, *([candidates] if self.saves else saved)], through(ops, h, norms)
