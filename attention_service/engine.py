"""The loop that turns requests into steps, and steps into responses."""

import logging
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import NoReturn

from attention_service.batch import StepBatch
from attention_service.generation import Generation, Outbox, Result, is_last
from attention_service.runner import GraphRunner
from attention_service.scheduler import Scheduler, Sequence
from moesplit.errors import Cancelled, MoesplitError, Overloaded

log = logging.getLogger(__name__)

MAX_REQUESTS = 1024  # running and waiting


class Engine:
    """`submit` and `cancel` may be called from any thread. Every request gets a last result."""

    def __init__(self, runner: GraphRunner, scheduler: Scheduler) -> None:
        self._runner, self._scheduler = runner, scheduler
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._generations: dict[Sequence, Generation] = {}
        self._mail: defaultdict[Outbox, list[tuple[int, Result]]] = defaultdict(list)

    def submit(self, generations: list[Generation]) -> None:
        self._commands.put(partial(self._admit, generations))

    def cancel(self, generation: Generation) -> None:
        """Does nothing to a request that has ended."""
        self._commands.put(partial(self._emit, generation, Cancelled("the request was cancelled")))

    def run(self) -> NoReturn:
        while True:
            while not (self._generations and self._commands.empty()):
                self._deliver()
                self._commands.get()()
            self._step()

    def _admit(self, generations: list[Generation]) -> None:
        for generation in generations:
            self._generations[generation.sequence] = generation
            self._scheduler.add(generation.sequence)
            if len(self._generations) > MAX_REQUESTS:
                self._emit(generation, Overloaded(f"{MAX_REQUESTS} requests are already waiting"))
            else:
                self._emit(generation, generation.accepted())

    def _step(self) -> None:
        step = self._scheduler.next_step()
        batch = StepBatch.pack([chunk for _, chunk in step])
        try:
            # The last step's responses go out while this one computes, rather than before it.
            logits = self._runner.step(batch, on_start=self._deliver)
        except MoesplitError as error:
            log.warning("a step of %d requests failed: %s", len(step), error)
            for sequence, _ in step:
                self._emit(self._generations[sequence], error.with_traceback(None))
            return
        ready = [self._generations[sequence] for sequence, chunk in step if chunk.outputs]
        for generation, row in zip(ready, logits, strict=True):
            try:
                self._emit(generation, generation.advance(row))
            except MoesplitError as error:
                self._emit(generation, error)

    def _emit(self, generation: Generation, result: Result) -> None:
        if generation.sequence not in self._generations:
            return
        self._mail[generation.outbox].append((generation.id, result))
        if is_last(result):
            self._scheduler.remove(generation.sequence)
            del self._generations[generation.sequence]

    def _deliver(self) -> None:
        """One item for each call, since every message that grpcio sends takes our GIL."""
        for outbox, results in self._mail.items():
            outbox.put(results)
        self._mail.clear()
