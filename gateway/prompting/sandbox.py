"""The processes that render templates. They start when first needed, and end with this one."""

from pathlib import Path
from queue import LifoQueue

from gateway.conversation import Json
from moesplit.errors import InvalidRequest
from moesplit.host.workers import Worker

_SCRIPT = Path(__file__).with_name("sandbox_worker.py")
_COUNT = 4
_idle: LifoQueue[Worker | None] = LifoQueue()
for _ in range(_COUNT):
    _idle.put(None)


class TemplateFailure(InvalidRequest):
    pass


def render(source: str, variables: Json | None) -> str:
    """It blocks. Without variables, it only checks the syntax."""
    worker = _idle.get()
    try:
        if worker is None or worker.has_ended():
            worker = Worker(_SCRIPT)
        worker.channel.send((source, variables))
        worked, text = worker.channel.recv()
    except (EOFError, OSError):
        worker = None
        worked = False
        text = "it takes too much time or memory"
    finally:
        _idle.put(worker)
    if not worked:
        raise TemplateFailure(f"the chat template fails: {text}")
    return str(text)
