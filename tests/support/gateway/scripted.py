"""An attention service that says what it is told to, and keeps what it was asked."""

import re
import threading
import time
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


def text_of(pieces):
    return "".join(piece.text or piece.markup for piece in pieces)


def _saying(text):
    """Bytes stand for a control token."""
    if isinstance(text, bytes):
        return pb.GenerateResponse(tokens=[pb.Token(spelling=text, control=True)])
    return pb.GenerateResponse(text=text, tokens=[pb.Token()])


def _batch(request_id, responses):
    return pb.GenerateManyResponse(events=[{"id": request_id, "response": r} for r in responses])


class Scripted(inference_pb2_grpc.InferenceServicer):
    def __init__(self, script, finishes, info):
        self.script, self.finishes, self.requests = script, finishes, []
        self.info = info
        self.finish = pb.FINISH_REASON_END_TOKEN
        self.failure = None  # with which it refuses every request
        self.started, self.cancelled = threading.Event(), threading.Event()

    @property
    def prompt(self):
        return text_of(self.requests[-1].prompt)

    def say(self, *output, finish=pb.FINISH_REASON_END_TOKEN):
        """Sets the script, with its text cut into short tokens."""
        self.script = []
        for step in output:
            self.script += re.findall(".{1,3}", step, re.S) if isinstance(step, str) else [step]
        self.finish = finish

    def answer(self, request):
        usage = pb.Usage(prompt_tokens=10, completion_tokens=len(self.script), cached_tokens=4)
        return self.script, usage

    def GetModelInfo(self, request, context):
        return self.info

    def _messages(self, start):
        """A number in the script is a pause in seconds, and an Event one until that is set."""
        script, usage = self.answer(start.request)
        responses = [pb.GenerateResponse(usage=usage)]
        is_first = True
        for step in script:
            if isinstance(step, str | bytes):
                responses.append(_saying(step))
                if is_first:
                    responses[-1].usage.CopyFrom(usage)
                is_first = False
                continue
            yield _batch(start.id, responses)
            responses = []
            step.wait(60) if isinstance(step, threading.Event) else time.sleep(step)
        if self.finishes:
            responses[-1].MergeFrom(pb.GenerateResponse(finish_reason=self.finish, usage=usage))
        yield _batch(start.id, responses)

    def GenerateMany(self, messages, context):
        for message in messages:
            for start in message.start:
                self.requests.append(start.request)
                if self.failure:
                    yield pb.GenerateManyResponse(
                        events=[{"id": start.id, "failure": self.failure}]
                    )
                    continue
                yield from self._messages(start)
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
