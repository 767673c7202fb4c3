"""The loop that turns requests into steps, and steps into responses."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue

from attention_service.batch import StepBatch
from attention_service.fleet.dispatch import Uncovered
from attention_service.generation import Generation, Outbox, Result, is_last
from attention_service.runner import GraphRunner
from attention_service.scheduler import Scheduler, Sequence
from moesplit.errors import Cancelled, MoesplitError, Overloaded, Unavailable

log = logging.getLogger(__name__)

MAX_REQUESTS = 1024  # running and waiting
_STEP_ATTEMPTS = 5  # a step that keeps bringing its nodes down is given up
STOPPING = "the attention service is stopping"


@dataclass(slots=True)
class Totals:
    computed_tokens: int = 0
    generated_tokens: int = 0
    failures: int = 0
    step_s: float = 0.0


class Engine:
    """All but `run` may be called from any thread. Every request gets a last result."""

    def __init__(
        self,
        runner: GraphRunner,
        scheduler: Scheduler,
        outage: Callable[[], str | None],
        recovery_wait_s: float,
    ) -> None:
        """While there is an `outage`, each request waits for so long, and then fails with it."""
        self.totals = Totals()
        self.stop_by: float | None = None  # set while it drains
        self._runner, self._scheduler = runner, scheduler
        self._outage, self._recovery_wait_s = outage, recovery_wait_s
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._generations: dict[Sequence, Generation] = {}
        # With when they came. They are accepted only once there are nodes, so that a refusal can
        # still be the first that a client hears.
        self._newcomers: dict[Generation, float] = {}
        self._attempts = 0
        self._mail: defaultdict[Outbox, list[tuple[int, Result]]] = defaultdict(list)

    @property
    def requests(self) -> int:
        return len(self._generations)

    def submit(self, generations: list[Generation]) -> None:
        self._commands.put(partial(self._admit, generations))

    def cancel(self, generation: Generation) -> None:
        """Does nothing to a request that has ended."""
        self._commands.put(partial(self._emit, generation, Cancelled("the request was cancelled")))

    def drain(self, wait_s: float) -> None:
        """Refuses new requests, and has `run` return when the others are done or the time is up."""
        self.stop_by = time.monotonic() + wait_s
        self._commands.put(lambda: None)

    def abort(self, error: MoesplitError) -> None:
        def raise_it() -> None:
            raise error

        self._commands.put(raise_it)

    def run(self) -> None:
        while self.stop_by is None or (self._generations and time.monotonic() < self.stop_by):
            if not (self._generations and self._commands.empty()):
                self._deliver()
                self._commands.get()()
            elif self._outage():
                self._await_nodes()
            else:
                self._step()
        for generation in list(self._generations.values()):
            self._emit(generation, Unavailable(STOPPING))
        self._deliver()

    def _admit(self, generations: list[Generation]) -> None:
        for generation in generations:
            self._generations[generation.sequence] = generation
            self._scheduler.add(generation.sequence)
            self._newcomers[generation] = time.monotonic()
            if self.stop_by is not None:
                self._emit(generation, Unavailable(STOPPING))
            elif len(self._generations) > MAX_REQUESTS:
                self._emit(generation, Overloaded(f"{MAX_REQUESTS} requests are already waiting"))

    def _await_nodes(self) -> None:
        began = time.monotonic()
        while self._generations and (problem := self._outage()):
            now = time.monotonic()
            for generation in list(self._generations.values()):
                waited_s = now - max(began, self._newcomers.get(generation, began))
                if waited_s >= self._recovery_wait_s or now >= (self.stop_by or now + 1):
                    self._emit(generation, Unavailable(problem))
            self._deliver()
            with suppress(Empty):
                self._commands.get(timeout=0.01)()

    def _step(self) -> None:
        for generation in self._newcomers:
            self._emit(generation, generation.accepted())
        self._newcomers.clear()
        step, began = self._scheduler.next_step(), time.monotonic()
        batch = StepBatch.pack([chunk for _, chunk in step])
        try:
            # The last step's responses go out while this one computes, rather than before it.
            logits = self._runner.step(batch, on_start=self._deliver)
        except MoesplitError as error:
            self._attempts += 1
            if isinstance(error, Uncovered) and self._attempts < _STEP_ATTEMPTS:
                self._scheduler.undo(step)
                return
            log.warning("a step of %d requests failed: %s", len(step), error)
            for sequence, _ in step:
                self._emit(self._generations[sequence], error.with_traceback(None))
            self._attempts = 0
            return
        self._attempts = 0
        ready = [self._generations[sequence] for sequence, chunk in step if chunk.outputs]
        for generation, row in zip(ready, logits, strict=True):
            try:
                self._emit(generation, generation.advance(row))
            except MoesplitError as error:
                self._emit(generation, error)
        self.totals.computed_tokens += len(batch.token_ids)
        self.totals.generated_tokens += len(ready)
        self.totals.step_s += time.monotonic() - began

    def _emit(self, generation: Generation, result: Result) -> None:
        if generation.sequence not in self._generations:
            return
        self._mail[generation.outbox].append((generation.id, result))
        if is_last(result):
            self._scheduler.remove(generation.sequence)
            del self._generations[generation.sequence]
            self._newcomers.pop(generation, None)
            self.totals.failures += isinstance(result, MoesplitError) and not isinstance(
                result, Cancelled
            )

    def _deliver(self) -> None:
        """One item for each call, since every message that grpcio sends takes our GIL."""
        for outbox, results in self._mail.items():
            outbox.put(results)
        self._mail.clear()
