"""How each step uses the nodes: whole or in halves, and over many replicas or few."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from attention_service.backends.base import Action
from attention_service.batch import Limits, StepBatch
from attention_service.fleet.fleet import Fleet
from attention_service.runner.graph_runner import GraphRunner
from attention_service.scheduling.costs import Costs
from moesplit.arrays import Floats

_LEAST_HALVED = 8  # tokens
_RUN_STEPS = 4  # in a row with one tactic. The first is not counted
_ROUNDS = 2
_FIRST_PAUSE, _LONGEST_PAUSE = 256, 4096  # steps between two trials
_LEAST_GAIN = 1.03  # over an earlier tactic


@dataclass(frozen=True, slots=True)
class Tactic:
    in_halves: bool
    gathers: bool  # its work on as few replicas as it can


class Trial:
    """Times some tactics in turns, keeps to the fastest, and does so again now and then."""

    def __init__(self, tactics: Sequence[Tactic]) -> None:
        self._tactics = tactics
        self._best = tactics[0]
        self._costs: dict[Tactic, list[float]] = {tactic: [] for tactic in tactics}
        self._trial_steps = _ROUNDS * _RUN_STEPS * len(tactics)
        self._pause = _FIRST_PAUSE // 2
        self._step = 0

    @property
    def tactic(self) -> Tactic:
        if self._step >= self._trial_steps:
            return self._best
        return self._tactics[self._step // _RUN_STEPS % len(self._tactics)]

    def observe(self, cost: float) -> None:
        if self._step < self._trial_steps and self._step % _RUN_STEPS:
            self._costs[self.tactic].append(cost)
        self._step += 1
        if self._step == self._trial_steps:
            self._decide()
        elif self._step == self._trial_steps + self._pause:
            self._step = 0

    def _decide(self) -> None:
        best = self._tactics[0]
        for tactic in self._tactics[1:]:
            if median(self._costs[tactic]) * _LEAST_GAIN < median(self._costs[best]):
                best = tactic
        self._pause = min(2 * self._pause, _LONGEST_PAUSE) if best == self._best else _FIRST_PAUSE
        self._best = best
        self._costs = {tactic: [] for tactic in self._tactics}


class TacticalRunner:
    """A runner's steps, each in the way that is fastest for its size."""

    def __init__(
        self,
        runner: GraphRunner,
        fleet: Fleet,
        limits: Limits,
        costs: Costs,
        overlap: str,
        is_on_host: bool,
    ) -> None:
        """`is_on_host` says that attention computes on this process's cores."""
        self.halved_steps = 0
        self.interrupt = runner.interrupt
        self._runner = runner
        self._fleet = fleet
        self._spare_state = limits.states
        # From here, even a half keeps a node bound by arithmetic, so halving costs next to nothing.
        self._large_tokens = min(2 * costs.least_chunk, limits.step_tokens)
        self._overlap = overlap
        self._is_on_host = is_on_host
        self._trials: dict[tuple[int, tuple[Tactic, ...]], Trial] = {}

    def step(self, batch: StepBatch, on_start: Action, between_layers: Action) -> Floats:
        tokens = len(batch.token_ids)
        is_large = tokens >= self._large_tokens
        may_gather = self._fleet.config.replicas > 1 and not is_large
        tactics = tuple(
            Tactic(in_halves, gathers)
            for in_halves in self._halvings(batch, is_large)
            for gathers in ((False, True) if may_gather else (False,))
        )
        if len(tactics) == 1:
            return self._run(tactics[0], batch, on_start, between_layers)
        key = tokens.bit_length(), tactics
        if key not in self._trials:
            self._trials[key] = Trial(tactics)
        trial = self._trials[key]
        started_at = time.monotonic()
        logits = self._run(trial.tactic, batch, on_start, between_layers)
        trial.observe((time.monotonic() - started_at) / tokens)
        return logits

    def _halvings(self, batch: StepBatch, is_large: bool) -> tuple[bool, ...]:
        if self._overlap == "always":
            return (self._runner.can_halve(batch),)
        if self._overlap == "never" or len(batch.token_ids) < _LEAST_HALVED:
            return (False,)
        shares = self._fleet.shares_cores() if self._is_on_host else [False]
        if all(shares) or not self._runner.can_halve(batch):
            return (False,)
        return (True,) if is_large and not any(shares) else (False, True)

    def _run(
        self, tactic: Tactic, batch: StepBatch, on_start: Action, between_layers: Action
    ) -> Floats:
        self._fleet.dispatcher.set_gathers(tactic.gathers)
        if not tactic.in_halves:
            return self._runner.step(batch, on_start, between_layers)
        self.halved_steps += 1
        return self._runner.step_in_halves(batch, self._spare_state, on_start, between_layers)
