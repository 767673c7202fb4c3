"""An attention service that says what it is told to, and keeps what it was asked."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
from grpc_health.v1 import health, health_pb2_grpc

from moesplit.v1 import inference_pb2 as pb
from moesplit.v1 import inference_pb2_grpc
from tests.support.models.tiny import CONTROLS, TEMPLATE


def info_for(template, controls=CONTROLS):
    tokens = [
        pb.Token(id=i, spelling=text.encode(), control=True) for i, text in enumerate(controls)
    ]
    return pb.GetModelInfoResponse(name="scripted", chat_template=template, control_tokens=tokens)


def _saying(text):
    """Bytes stand for a control token."""
    if isinstance(text, bytes):
        return pb.GenerateResponse(tokens=[pb.Token(spelling=text, control=True)])
    return pb.GenerateResponse(text=text, tokens=[pb.Token()])


class Scripted(inference_pb2_grpc.InferenceServicer):
    def __init__(self, script, finishes, info):
        self.script, self.finishes, self.requests = script, finishes, []
        self.info = info
        self.failure = None  # with which it refuses every request
        self.started, self.cancelled = threading.Event(), threading.Event()

    @property
    def prompt(self):
        return "".join(piece.text or piece.markup for piece in self.requests[-1].prompt)

    def GetModelInfo(self, request, context):
        return self.info

    def GenerateMany(self, messages, context):
        for message in messages:
            for start in message.start:
                self.requests.append(start.request)
                if self.failure:
                    yield pb.GenerateManyResponse(
                        events=[{"id": start.id, "failure": self.failure}]
                    )
                    continue
                usage = pb.Usage(
                    prompt_tokens=10, completion_tokens=len(self.script), cached_tokens=4
                )
                responses = [pb.GenerateResponse(usage=usage)]
                responses += [_saying(text) for text in self.script]
                if self.finishes:
                    responses[-1].MergeFrom(
                        pb.GenerateResponse(finish_reason=pb.FINISH_REASON_END_TOKEN, usage=usage)
                    )
                yield pb.GenerateManyResponse(
                    events=[{"id": start.id, "response": r} for r in responses]
                )
                self.started.set()
            if message.cancel:
                self.cancelled.set()


@contextmanager
def scripted(services, script, finishes=True, info=None):
    service = Scripted(script, finishes, info or info_for(TEMPLATE))
    healthy = health.HealthServicer()
    service.address = f"unix:{services.folder}/{id(service):x}"
    service.server = grpc.server(ThreadPoolExecutor(4))
    inference_pb2_grpc.add_InferenceServicer_to_server(service, service.server)
    health_pb2_grpc.add_HealthServicer_to_server(healthy, service.server)
    healthy.set("moesplit.v1.Inference", "SERVING")
    service.server.add_insecure_port(service.address)
    service.server.start()
    try:
        yield service
    finally:
        service.server.stop(0)
