"""The loop that turns requests into steps, and steps into responses."""

import logging
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue

from attention_service.backends.base import is_out_of_memory
from attention_service.batch import Chunk, StepBatch
from attention_service.engine.choice import Choice
from attention_service.engine.generation import CANCELLED, Generation
from attention_service.engine.outbox import MAX_UNREAD_TOKENS, Outbox, Result
from attention_service.runner.graph_runner import GraphRunner
from attention_service.runner.tactics import TacticalRunner
from attention_service.sampling.sampler import DamagedOutput
from attention_service.scheduling.scheduler import Scheduler
from attention_service.scheduling.sequence import Sequence, Step
from moesplit._kernels import Logits
from moesplit.arrays import Floats
from moesplit.errors import Cancelled, MoesplitError, Overloaded, Unavailable, Uncovered
from moesplit.host.cpu import chosen_isa
from moesplit.net.latencies import Latencies
from moesplit.v1 import inference_pb2 as pb

log = logging.getLogger(__name__)

MAX_REQUESTS = 1024  # running and waiting, each choice counted
_KEPT_FOR_OTHERS = 128  # of those, from a tenant that has as many
_STEP_ATTEMPTS = 5  # a step that keeps bringing its nodes down is given up
STOPPING = "the attention service is stopping"
# How long a step waits for its grammars: a share of its own time, and more if nobody else waits.
_MASK_SHARE = 0.25
_LEAST_MASK_WAIT_S = 0.002
_LONE_MASK_WAIT_S = 0.05


@dataclass(frozen=True, slots=True)
class StepTimes:
    """Of the completed steps. Replaced, never changed, so that other threads see parts that fit."""

    steps: int = 0
    whole_s: float = 0.0
    experts_s: float = 0.0
    hop_s: float = 0.0

    def after(self, whole_s: float, experts_ns: int, hop_ns: int) -> "StepTimes":
        """In halves, the experts' time also covers attention's, and may exceed the whole."""
        return StepTimes(
            self.steps + 1,
            self.whole_s + whole_s,
            self.experts_s + min(experts_ns / 1e9, whole_s - hop_ns / 1e9),
            self.hop_s + hop_ns / 1e9,
        )


@dataclass(slots=True)
class Totals:
    computed_tokens: int = 0
    generated_tokens: int = 0
    failures: int = 0
    times: StepTimes = field(default_factory=StepTimes)


class _StepDropped(Exception):
    """Ends a step between two layers."""


class Engine:
    """All but `run` may be called from any thread. Every request gets a last result."""

    def __init__(
        self,
        runner: GraphRunner | TacticalRunner,
        scheduler: Scheduler,
        outage: Callable[[], str | None],
        recovery_wait_s: float,
        spent_ns: Callable[[], tuple[int, int]],
    ) -> None:
        """While there is an `outage`, each request waits for so long, and then fails with it.

        `spent_ns` gives the time so far in the experts and in the hop.
        """
        self.totals = Totals()
        self.latencies = Latencies("moesplit")
        self.scheduler = scheduler
        self.requests = 0  # from `reserve` to their last result
        self.stop_by: float | None = None  # set while it drains
        self.has_faulted = threading.Event()  # set on a failure that may not be the request's own
        self._spent_ns = spent_ns
        self._runner = runner
        self._scratch = Logits(chosen_isa())
        self._outage = outage
        self._recovery_wait_s = recovery_wait_s
        self._requests_lock = threading.Lock()
        self._places: Counter[str] = Counter()  # by tenant
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._generations: dict[Generation, list[Choice]] = {}  # with their unfinished choices
        self._choices: dict[Sequence, Choice] = {}
        # With when they came. They are accepted only once there are nodes, so that a refusal can
        # still be the first that a client hears.
        self._unaccepted: dict[Generation, float] = {}
        self._blocked: set[Choice] = set()  # by their grammars
        self._failed_attempts = 0
        self._fatal: MoesplitError | None = None
        self._undelivered: defaultdict[Outbox, list[Result]] = defaultdict(list)

    def reserve(self, generation: Generation) -> None:
        """Takes places in the queue, or raises at once. `submit` or `withdraw` must follow."""
        with self._requests_lock:
            if self.requests + generation.choices > MAX_REQUESTS:
                self.totals.failures += 1
                raise Overloaded(f"the queue is full: it takes {MAX_REQUESTS} requests")
            tenant = generation.request.tenant
            is_last_room = self.requests + generation.choices > MAX_REQUESTS - _KEPT_FOR_OTHERS
            if tenant and is_last_room and self._places[tenant] >= _KEPT_FOR_OTHERS:
                self.totals.failures += 1
                raise Overloaded("the queue's last places are kept for others, who have fewer")
            self.requests += generation.choices
            self._places[tenant] += generation.choices

    def withdraw(self, generation: Generation) -> None:
        self._release_places(generation, generation.choices)

    def submit(self, generations: list[Generation]) -> None:
        self._post(partial(self._admit, generations))

    def cancel(self, generation: Generation) -> None:
        """Also before `submit`. Does nothing to a request that has ended."""
        generation.is_cancelled = True
        self._post(partial(self._fail, generation, Cancelled(CANCELLED)))

    def ping(self) -> threading.Event:
        """It is set as soon as the engine's thread is between two layers, or idle."""
        answered = threading.Event()
        self._post(answered.set)
        return answered

    def drain(self, wait_s: float) -> None:
        """Refuses new requests, and has `run` return when the others are done or the time is up."""
        self.stop_by = time.monotonic() + wait_s
        self._post(lambda: None)

    def abort(self, error: MoesplitError) -> None:
        """Has `run` raise this."""
        self._fatal = error
        self._post(lambda: None)

    def run(self) -> None:
        while self.stop_by is None or (self._generations and not self._is_past_stop_time()):
            if self._fatal:
                raise self._fatal
            if not self._generations or not self._commands.empty():
                self._deliver()
                self._run_command()
            elif self._outage():
                self._await_nodes()
            else:
                self._step()
        for generation in list(self._generations):
            self._fail(generation, Unavailable(STOPPING))
        self._deliver()

    def _post(self, command: Callable[[], None]) -> None:
        self._commands.put(command)
        self._runner.interrupt()

    def _run_command(self, timeout_s: float | None = None) -> None:
        """Waits for one."""
        try:
            command = self._commands.get(timeout=timeout_s)
        except Empty:
            return
        command()

    def _is_past_stop_time(self) -> bool:
        return self.stop_by is not None and time.monotonic() >= self.stop_by

    def _release_places(self, generation: Generation, places: int) -> None:
        with self._requests_lock:
            self.requests -= places
            self._places -= Counter({generation.request.tenant: places})

    def _admit(self, generations: list[Generation]) -> None:
        for generation in generations:
            choices = [Choice(generation, index) for index in range(generation.choices)]
            self._generations[generation] = choices
            self._unaccepted[generation] = time.monotonic()
            for choice in choices:
                self._choices[choice.sequence] = choice
                self.scheduler.add(choice.sequence)
            if generation.is_cancelled:
                self._fail(generation, Cancelled(CANCELLED))
            elif self.stop_by is not None:
                self._fail(generation, Unavailable(STOPPING))

    def _accept_waiting(self) -> None:
        for generation in self._unaccepted:
            self._send(generation, generation.accepted(), is_last=False)
        self._unaccepted.clear()

    def _await_nodes(self) -> None:
        """Holds the requests through an outage, and fails each that has waited for too long."""
        started_at = time.monotonic()
        while self._generations and not self._fatal:
            outage = self._outage()
            if not outage:
                return
            stopping = self._is_past_stop_time()
            for generation in list(self._generations):
                arrived_at = self._unaccepted.get(generation, started_at)
                waited_s = time.monotonic() - max(started_at, arrived_at)
                if stopping or waited_s >= self._recovery_wait_s:
                    self._fail(generation, Unavailable(outage))
            self._deliver()
            self._run_command(timeout_s=0.01)

    def _step(self) -> None:
        self._accept_waiting()
        self._unblock()
        step = self.scheduler.next_step()
        if self.scheduler.failed_encodings:
            self._fail_encodings()
            return
        if not step:  # all wait for their grammars, their images or the disk
            self._deliver()
            self._run_command(timeout_s=_LEAST_MASK_WAIT_S)
            return
        started_at = time.monotonic()
        for sequence, _ in step:
            record = self._choices[sequence].generation.record
            if record.queue_s is None:
                record.queue_s = started_at - record.arrived_at
                self.latencies.queue.observe(record.queue_s)
        batch = StepBatch.pack([chunk for _, chunk in step])
        experts_before_ns, hop_before_ns = self._spent_ns()
        logits = self._forward(step, batch)
        if logits is None:
            return

        masks_by = self._mask_deadline(started_at)
        row = 0
        for sequence, chunk in step:
            choice = self._choices.get(sequence)  # it may have been cancelled meanwhile
            if choice:
                self._advance(choice, chunk, logits[row : row + chunk.outputs], masks_by)
            row += chunk.outputs

        seconds = time.monotonic() - started_at
        self.scheduler.observe(step, seconds)
        self.totals.computed_tokens += len(batch.token_ids)
        experts_ns, hop_ns = self._spent_ns()
        self.totals.times = self.totals.times.after(
            seconds, experts_ns - experts_before_ns, hop_ns - hop_before_ns
        )

    def _fail_encodings(self) -> None:
        while self.scheduler.failed_encodings:
            sequence, error = self.scheduler.failed_encodings.pop()
            log.warning("cannot encode an image: %s", error)
            problem: MoesplitError = Unavailable(f"the encoder failed on an image: {error}")
            if is_out_of_memory(error):
                problem = Overloaded("there is no memory to encode an image; lower --image-tokens")
            if sequence in self._choices:
                self._fail(self._choices[sequence].generation, problem)

    def _mask_deadline(self, started_at: float) -> float:
        now = time.monotonic()
        least_s = _LONE_MASK_WAIT_S if len(self._generations) == 1 else _LEAST_MASK_WAIT_S
        return now + max(least_s, _MASK_SHARE * (now - started_at))

    def _unblock(self) -> None:
        for choice in [each for each in self._blocked if each.can_sample(deadline=0)]:
            self._blocked.remove(choice)
            choice.sequence.is_blocked = False

    def _forward(self, step: Step, batch: StepBatch) -> Floats | None:
        """None if the step did not end. Its sequences that are still there will run again."""
        try:
            # The last step's responses go out while this one computes, rather than before it.
            logits = self._runner.step(batch, self._deliver, partial(self._between_layers, step))
        except _StepDropped:
            return None
        except MoesplitError as error:
            self._retry_or_fail(step, error)
            return None
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            self._shed_largest(step)
            return None
        self._failed_attempts = 0
        return logits

    def _retry_or_fail(self, step: Step, error: MoesplitError) -> None:
        self._failed_attempts += 1
        if isinstance(error, Uncovered) and self._failed_attempts < _STEP_ATTEMPTS:
            return
        self._failed_attempts = 0
        self.has_faulted.set()
        log.warning("a step of %d sequences failed: %s", len(step), error)
        for sequence, _ in step:
            choice = self._choices.get(sequence)
            if choice:
                self._fail(choice.generation, error.with_traceback(None))

    def _shed_largest(self, step: Step) -> None:
        """Fails the request that most likely took the memory. The others run again without it."""
        tokens = sum(len(chunk.token_ids) for _, chunk in step)
        problem = f"the attention service ran out of memory in a step of {tokens} tokens"
        log.warning(
            "%s; free some of its device's, or lower --chunk-tokens or --kv-tokens", problem
        )
        self.has_faulted.set()
        running = [(sequence, chunk) for sequence, chunk in step if sequence in self._choices]
        if running:
            sequence, _ = max(running, key=lambda each: (len(each[1].token_ids), each[1].start))
            self._fail(self._choices[sequence].generation, Overloaded(problem))

    def _between_layers(self, step: Step) -> None:
        """Takes requests in and lets them go, and drops a step that is now mostly in vain."""
        if self._commands.empty():
            return
        for _ in range(self._commands.qsize()):
            self._run_command()
        self._accept_waiting()
        self._deliver()
        if self.scheduler.drops(step):
            raise _StepDropped

    def _advance(self, choice: Choice, chunk: Chunk, logits: Floats, masks_by: float) -> None:
        sequence = choice.sequence
        generation = choice.generation
        length = len(sequence.token_ids)
        try:
            responses = list(choice.advance(chunk, logits, self._scratch, masks_by))
        except MoesplitError as error:
            if isinstance(error, DamagedOutput):
                self.has_faulted.set()
            self._fail(generation, error.with_traceback(None))
            return
        self.scheduler.advance(sequence, chunk)
        if sequence.is_blocked:
            self._blocked.add(choice)
        generated = len(sequence.token_ids) - length
        drafted = chunk.start + len(chunk.token_ids) - length
        self.totals.generated_tokens += generated
        if drafted > 0 and generated:
            self.scheduler.drafting.score(sequence, drafted, generated - 1)
        for response in responses:
            self._respond(choice, response)
        if generation.outbox.is_overfull:
            unread = f"the client has left {MAX_UNREAD_TOKENS} tokens of its responses unread"
            self._fail(generation, Overloaded(unread))

    def _respond(self, choice: Choice, response: pb.GenerateResponse) -> None:
        generation = choice.generation
        if response.tokens:
            self._time(choice, response)
        if response.finish_reason:
            self._remove(choice)
        tokens = response.tokens or response.prompt_tokens
        if tokens:
            size = len(tokens) * (1 + len(tokens[-1].candidates))
            self._send(generation, response, generation not in self._generations, size)

    def _time(self, choice: Choice, response: pb.GenerateResponse) -> None:
        record = choice.generation.record
        now = time.monotonic()
        record.generated_tokens += len(response.tokens)
        if record.first_token_s is None:
            record.first_token_s = now - record.arrived_at
            record.cached_tokens = response.usage.cached_tokens
            self.latencies.first_token.observe(record.first_token_s)
        if choice.last_token_at is None:
            response.timings.queue_s = record.queue_s or 0
            response.timings.prefill_s = now - record.arrived_at - response.timings.queue_s
        else:
            self.latencies.token_gap.observe(now - choice.last_token_at)
        choice.last_token_at = now

    def _fail(self, generation: Generation, error: MoesplitError) -> None:
        if generation not in self._generations:
            return
        for choice in self._generations[generation][::-1]:
            self._remove(choice)
        self._send(generation, error, is_last=True)
        if not isinstance(error, Cancelled):
            self.totals.failures += 1

    def _send(
        self,
        generation: Generation,
        outcome: pb.GenerateResponse | MoesplitError,
        is_last: bool,
        tokens: int = 0,
    ) -> None:
        """It leaves with the next `_deliver`."""
        self._undelivered[generation.outbox].append(Result(generation.id, outcome, is_last, tokens))
        if is_last:
            kind = type(outcome).__name__ if isinstance(outcome, MoesplitError) else "ok"
            generation.record.log(generation.request, len(generation.prompt), kind)

    def _remove(self, choice: Choice) -> None:
        self.scheduler.remove(choice.sequence)
        del self._choices[choice.sequence]
        self._blocked.discard(choice)
        unfinished = self._generations[choice.generation]
        unfinished.remove(choice)
        if not unfinished:
            del self._generations[choice.generation]
            self._unaccepted.pop(choice.generation, None)
        self._release_places(choice.generation, 1)

    def _deliver(self) -> None:
        """One item for each call, since every message that grpcio sends takes our GIL."""
        for outbox, results in self._undelivered.items():
            outbox.put(results)
        self._undelivered.clear()
