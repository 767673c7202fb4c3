"""The Inference service of inference.proto."""

import logging
import threading
from collections.abc import Iterator

import grpc

from attention_service.engine import MAX_REQUESTS, STOPPING, Engine
from attention_service.fleet.fleet import Fleet
from attention_service.fleet.report import status_of
from attention_service.generation import Generation, Outbox, Result, is_last
from attention_service.tokenizer import Tokenizer
from moesplit.checkpoint import Checkpoint
from moesplit.errors import InvalidRequest, MoesplitError
from moesplit.rpc_server import reporting
from moesplit.v1 import inference_pb2 as pb
from moesplit.v1.inference_pb2_grpc import InferenceServicer

log = logging.getLogger(__name__)

SERVICE = pb.DESCRIPTOR.services_by_name["Inference"].full_name
MAX_REQUEST_BYTES = 64 << 20
_MAX_TOKENIZE_BYTES = 4 << 20
_MAX_DETOKENIZE_IDS = 1 << 20


def model_info(
    checkpoint: Checkpoint, tokenizer: Tokenizer, context_tokens: int
) -> pb.GetModelInfoResponse:
    def spelled(token: int | None) -> str:
        return "" if token is None else tokenizer.decode([token])

    return pb.GetModelInfoResponse(
        name=checkpoint.get("general.name", str, "") or checkpoint.path.stem,
        architecture=checkpoint.architecture,
        context_tokens=context_tokens,
        vocabulary_size=len(tokenizer),
        chat_template=checkpoint.get("tokenizer.chat_template", str, ""),
        control_tokens=[
            pb.Token(id=token, spelling=text.encode(), control=True)
            for text, token in tokenizer.control_ids.items()
        ],
        bos_token=spelled(tokenizer.bos_id),
        eos_token=spelled(tokenizer.eos_id),
    )


class InferenceService(InferenceServicer):
    def __init__(
        self, engine: Engine, fleet: Fleet, tokenizer: Tokenizer, info: pb.GetModelInfoResponse
    ) -> None:
        self.engine, self._fleet, self._tokenizer, self._info = engine, fleet, tokenizer, info

    def prepare(
        self, request: pb.GenerateRequest, outbox: Outbox, request_id: int = 0
    ) -> Generation:
        return Generation(request, self._tokenizer, self._info.context_tokens, outbox, request_id)

    def problem(self) -> str | None:
        """Why the service is not ready."""
        return STOPPING if self.engine.stop_by is not None else self._fleet.problem()

    def Generate(
        self, request: pb.GenerateRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.GenerateResponse]:
        with reporting(context):
            generation = self.prepare(request, Outbox())
            self.engine.submit([generation])
            if not context.add_callback(lambda: self.engine.cancel(generation)):
                self.engine.cancel(generation)
            while True:
                for _, result in generation.outbox.get():
                    if isinstance(result, MoesplitError):
                        raise result
                    yield result
                    if result.finish_reason:
                        return

    def GenerateMany(
        self, request_iterator: Iterator[pb.GenerateManyRequest], context: grpc.ServicerContext
    ) -> Iterator[pb.GenerateManyResponse]:
        call = _SharedCall(self)
        if context.add_callback(call.cancel_all):
            threading.Thread(target=call.read, args=[request_iterator], daemon=True).start()
            with reporting(context):
                yield from call.responses()

    def Tokenize(
        self, request: pb.TokenizeRequest, context: grpc.ServicerContext
    ) -> pb.TokenizeResponse:
        with reporting(context):
            if request.ByteSize() > _MAX_TOKENIZE_BYTES:
                raise InvalidRequest(f"Tokenize takes at most {_MAX_TOKENIZE_BYTES >> 20} MiB")
            return pb.TokenizeResponse(ids=self._tokenizer.encode(request.pieces, request.add_bos))

    def Detokenize(
        self, request: pb.DetokenizeRequest, context: grpc.ServicerContext
    ) -> pb.DetokenizeResponse:
        with reporting(context):
            if len(request.ids) > _MAX_DETOKENIZE_IDS:
                raise InvalidRequest(f"Detokenize takes at most {_MAX_DETOKENIZE_IDS} ids")
            text = self._tokenizer.decode(request.ids, request.skip_control_tokens)
            return pb.DetokenizeResponse(text=text)

    def GetModelInfo(
        self, request: pb.GetModelInfoRequest, context: grpc.ServicerContext
    ) -> pb.GetModelInfoResponse:
        return self._info

    def GetStatus(
        self, request: pb.GetStatusRequest, context: grpc.ServicerContext
    ) -> pb.GetStatusResponse:
        return status_of(self._fleet, self.problem())


class _SharedCall:
    """One GenerateMany call. One thread reads its requests while another writes its responses."""

    def __init__(self, service: InferenceService) -> None:
        self._service = service
        self._outbox = Outbox()
        self._lock = threading.Lock()
        # The ids whose last event has not been sent. None stands for one that was refused.
        self._open: dict[int, Generation | None] = {}
        self._reading, self._cancelled = True, False
        self._error: MoesplitError | None = None

    def read(self, messages: Iterator[pb.GenerateManyRequest]) -> None:
        try:
            for message in messages:
                self._start(message)
                for request_id in message.cancel:
                    if generation := self._open.get(request_id):
                        self._service.engine.cancel(generation)
        except InvalidRequest as error:
            self._error = error
        except grpc.RpcError:
            pass  # the call is over, and cancel_all sees to the rest
        finally:
            self._reading = False
            self._outbox.put([])

    def _start(self, message: pb.GenerateManyRequest) -> None:
        if len(message.start) > MAX_REQUESTS:
            raise InvalidRequest(f"one message can start at most {MAX_REQUESTS} requests")
        generations = []
        for start in message.start:
            if start.id in self._open:
                raise InvalidRequest(f"the id {start.id} is already in use on this call")
            self._open[start.id] = None
            try:
                generations.append(self._service.prepare(start.request, self._outbox, start.id))
            except MoesplitError as error:
                self._outbox.put([(start.id, error)])
            except Exception:  # a gateway's other requests share this call, and must go on
                log.exception("cannot start a request")
                self._outbox.put([(start.id, MoesplitError("the request could not be started"))])
        with self._lock:
            if generations and not self._cancelled:
                self._open.update((generation.id, generation) for generation in generations)
                self._service.engine.submit(generations)

    def cancel_all(self) -> None:
        with self._lock:
            self._cancelled = True
            for generation in filter(None, list(self._open.values())):
                self._service.engine.cancel(generation)
        self._outbox.put([])

    def responses(self) -> Iterator[pb.GenerateManyResponse]:
        while not self._cancelled and (self._reading or self._open) and not self._error:
            if results := self._outbox.get():
                yield pb.GenerateManyResponse(events=[self._event(*item) for item in results])
        if self._error:
            raise self._error

    def _event(self, request_id: int, result: Result) -> pb.GenerateManyResponse.Event:
        if is_last(result):
            del self._open[request_id]
        if isinstance(result, MoesplitError):
            failure = pb.GenerateManyResponse.Failure(code=result.code, message=str(result))
            return pb.GenerateManyResponse.Event(id=request_id, failure=failure)
        return pb.GenerateManyResponse.Event(id=request_id, response=result)
