"""The Inference service of inference.proto."""

import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import grpc

from attention_service.api.activity import activity_of
from attention_service.api.generate_many import GenerateManyCall, prepare
from attention_service.api.health import Health
from attention_service.api.text_budget import TextBudget
from attention_service.engine.engine import Engine
from attention_service.engine.generation import CANCELLED, Generation, GenerationSettings
from attention_service.engine.outbox import Outbox
from attention_service.fleet.expert_load import ExpertLoadCounter
from attention_service.fleet.fleet import Fleet
from attention_service.fleet.report import status_of
from attention_service.images.pieces import text_bytes, with_image_ids
from attention_service.runner.loading import LoadedModel
from moesplit.errors import Cancelled, InvalidRequest, MoesplitError
from moesplit.net.grpc_server import reporting
from moesplit.release import RELEASE
from moesplit.v1 import inference_pb2 as pb
from moesplit.v1.inference_pb2_grpc import InferenceServicer
from moesplit.wire.error_details import to_trailers
from moesplit.wire.request_limits import MAX_DETOKENIZE_IDS

SERVICE = pb.DESCRIPTOR.services_by_name["Inference"].full_name
_MAX_TOKENIZE_BYTES = 4 << 20
_SPELLING_BYTES = 8  # about


@contextmanager
def _detailing(context: grpc.ServicerContext) -> Iterator[None]:
    try:
        yield
    except MoesplitError as error:
        context.set_trailing_metadata(to_trailers(error))
        raise


class InferenceService(InferenceServicer):
    def __init__(
        self,
        engine: Engine,
        fleet: Fleet,
        settings: GenerationSettings,
        info: pb.GetModelInfoResponse,
        file_type: str,
        model: LoadedModel,
        health: Health,
    ) -> None:
        self._health = health
        self._budget = TextBudget()
        self._model = model
        self.engine = engine
        self._fleet = fleet
        self._settings = settings
        self._info = info
        self._served = pb.ServedModel(
            name=info.name,
            architecture=info.architecture,
            type=file_type,
            context_tokens=info.context_tokens,
            kv_type=model.limits.kv_type,
            takes_images=info.takes_images,
        )
        self._tokenizer = settings.tokenizer
        self._load_counter = ExpertLoadCounter(fleet)
        self._instance_id = secrets.token_hex(8)
        self._started_at = time.monotonic()

    def Generate(
        self, request: pb.GenerateRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.GenerateResponse]:
        with reporting(context), _detailing(context):
            metadata = dict(context.invocation_metadata())
            request.request_id = request.request_id or str(metadata.get("x-request-id", ""))
            generation = Generation(request, self._settings, Outbox())
            self.engine.reserve(generation)
            if not context.add_callback(lambda: self.engine.cancel(generation)):
                self.engine.cancel(generation)
            prepare(self.engine, generation, self._budget)
            self.engine.submit([generation])
            while True:
                for result in generation.outbox.get():
                    if isinstance(result.outcome, MoesplitError):
                        raise result.outcome
                    yield result.outcome
                    if result.is_last:
                        return

    def GenerateMany(
        self, request_iterator: Iterator[pb.GenerateManyRequest], context: grpc.ServicerContext
    ) -> Iterator[pb.GenerateManyResponse]:
        call = GenerateManyCall(self.engine, self._settings, self._budget)
        if context.add_callback(call.cancel_all):
            threading.Thread(target=call.read, args=[request_iterator], daemon=True).start()
            with reporting(context):
                yield from call.responses()

    def Tokenize(
        self, request: pb.TokenizeRequest, context: grpc.ServicerContext
    ) -> pb.TokenizeResponse:
        def check_wanted() -> None:
            if not context.is_active():
                raise Cancelled(CANCELLED)

        with reporting(context):
            size = text_bytes(request.pieces, request.ByteSize())
            if size > _MAX_TOKENIZE_BYTES:
                raise InvalidRequest(f"Tokenize takes at most {_MAX_TOKENIZE_BYTES >> 20} MiB")
            response = pb.TokenizeResponse()
            with self._budget.holding(size):
                vision = self._settings.vision
                images = vision.check(request.pieces, check_wanted)
                pieces = with_image_ids(request.pieces, images, vision)
                for ids in self._tokenizer.encode_slices(pieces, request.add_bos, check_wanted):
                    response.ids.extend(ids)
            return response

    def Detokenize(
        self, request: pb.DetokenizeRequest, context: grpc.ServicerContext
    ) -> pb.DetokenizeResponse:
        with reporting(context):
            if len(request.ids) > MAX_DETOKENIZE_IDS:
                raise InvalidRequest(f"Detokenize takes at most {MAX_DETOKENIZE_IDS} ids")
            with self._budget.holding(_SPELLING_BYTES * len(request.ids)):
                text = self._tokenizer.decode(request.ids, request.skip_control_tokens)
            return pb.DetokenizeResponse(text=text)

    def GetModelInfo(
        self, request: pb.GetModelInfoRequest, context: grpc.ServicerContext
    ) -> pb.GetModelInfoResponse:
        return self._info

    def GetStatus(
        self, request: pb.GetStatusRequest, context: grpc.ServicerContext
    ) -> pb.GetStatusResponse:
        status = status_of(self._fleet, self._health.problem())
        uptime_s = time.monotonic() - self._started_at
        status.activity.CopyFrom(activity_of(self.engine, self._instance_id, uptime_s))
        status.model.CopyFrom(self._served)
        status.release = RELEASE
        status.device.CopyFrom(self._model.status())
        status.device_experts.CopyFrom(self._model.experts_status())
        if request.expert_load:
            status.expert_load.CopyFrom(self._load_counter.load())
        return status
