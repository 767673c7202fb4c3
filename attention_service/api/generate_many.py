"""One GenerateMany call. One thread reads its requests while another writes its responses."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import grpc

from attention_service.api.text_budget import SMALL_BYTES, TextBudget
from attention_service.engine.engine import MAX_REQUESTS, Engine
from attention_service.engine.generation import Generation, GenerationSettings
from attention_service.engine.outbox import Outbox, Result
from attention_service.images.pieces import text_bytes
from moesplit.errors import InvalidRequest, MoesplitError
from moesplit.v1 import inference_pb2 as pb
from moesplit.wire.error_details import to_failure

log = logging.getLogger(__name__)

_MAX_UNREAD_ENDS = 4 * MAX_REQUESTS


def prepare(engine: Engine, generation: Generation, budget: TextBudget) -> None:
    """For a request that has its places in the queue. If it fails, it gives them back."""
    try:
        with budget.holding(text_bytes(generation.request.prompt, generation.request.ByteSize())):
            generation.prepare()
    except BaseException:
        engine.withdraw(generation)
        raise


def _has_images(generations: list[Generation]) -> bool:
    """Even a small file may take long to decode."""
    return any(piece.HasField("image") for each in generations for piece in each.request.prompt)


class GenerateManyCall:
    def __init__(self, engine: Engine, settings: GenerationSettings, budget: TextBudget) -> None:
        self._engine = engine
        self._settings = settings
        self._budget = budget
        self._outbox = Outbox()
        self._change = threading.Condition()
        # The ids whose last event has not been sent. None stands for one that was refused.
        self._open: dict[int, Generation | None] = {}
        self._reading = True
        self._cancelled = False
        self._error: MoesplitError | None = None

    def read(self, messages: Iterator[pb.GenerateManyRequest]) -> None:
        try:
            for message in messages:
                self._start(message)
                for request_id in message.cancel:
                    if generation := self._open.get(request_id):
                        self._engine.cancel(generation)
                with self._change:  # a client that does not read is not read either
                    self._change.wait_for(
                        lambda: self._cancelled or len(self._open) < _MAX_UNREAD_ENDS
                    )
        except InvalidRequest as error:
            self._error = error
        except grpc.RpcError:
            pass  # the call is over, and cancel_all sees to the rest
        finally:
            self._reading = False
            self._outbox.put([])

    def cancel_all(self) -> None:
        with self._change:
            self._cancelled = True
            for generation in filter(None, self._open.values()):
                self._engine.cancel(generation)
            self._change.notify()
        self._outbox.put([])

    def responses(self) -> Iterator[pb.GenerateManyResponse]:
        while not self._cancelled and (self._reading or self._open) and not self._error:
            if results := self._outbox.get():
                yield pb.GenerateManyResponse(events=list(map(self._event, results)))
        if self._error:
            raise self._error

    def _start(self, message: pb.GenerateManyRequest) -> None:
        if len(message.start) > MAX_REQUESTS:
            raise InvalidRequest(f"one message can start at most {MAX_REQUESTS} requests")
        reserved: list[Generation] = []
        try:
            for start in message.start:
                if start.id in self._open:
                    raise InvalidRequest(f"the id {start.id} is already in use on this call")
                with self._reporting(start.id):
                    reserved.append(self._reserve(start))
        finally:
            self._dispatch(
                reserved, is_large=message.ByteSize() > SMALL_BYTES or _has_images(reserved)
            )

    def _reserve(self, start: pb.GenerateManyRequest.Start) -> Generation:
        with self._change:
            self._open[start.id] = None
        generation = Generation(start.request, self._settings, self._outbox, start.id)
        self._engine.reserve(generation)
        with self._change:
            self._open[start.id] = generation
            generation.is_cancelled = self._cancelled
        return generation

    def _dispatch(self, generations: list[Generation], is_large: bool) -> None:
        """What may be slow gets a thread, so that later requests and cancellations are read."""
        slow = [[each] for each in generations if each.needs_compiling]
        together = [each for each in generations if not each.needs_compiling]
        if is_large:
            slow.append(together)
        else:
            self._submit(together)
        for group in slow:
            threading.Thread(target=self._submit, args=[group], daemon=True).start()

    def _submit(self, generations: list[Generation]) -> None:
        prepared = []
        for generation in generations:
            with self._reporting(generation.id):
                prepare(self._engine, generation, self._budget)
                prepared.append(generation)
        if prepared:
            self._engine.submit(prepared)

    @contextmanager
    def _reporting(self, request_id: int) -> Iterator[None]:
        try:
            yield
        except MoesplitError as error:
            self._outbox.put([Result(request_id, error, True)])
        except Exception:  # a gateway's other requests share this call, and must go on
            log.exception("cannot start a request")
            self._outbox.put(
                [Result(request_id, MoesplitError("the request could not be started"), True)]
            )

    def _event(self, result: Result) -> pb.GenerateManyResponse.Event:
        request_id = result.request_id
        outcome = result.outcome
        if result.is_last:
            with self._change:
                del self._open[request_id]
                self._change.notify()
        if isinstance(outcome, MoesplitError):
            return pb.GenerateManyResponse.Event(id=request_id, failure=to_failure(outcome))
        return pb.GenerateManyResponse.Event(id=request_id, response=outcome)
