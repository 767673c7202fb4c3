"""The processes that render templates. They start when first needed, and end with this one."""

from pathlib import Path

from gateway.conversation import Json
from moesplit.errors import InvalidRequest
from moesplit.host.workers import Overwhelmed, WorkerPool

_WORKERS = WorkerPool(Path(__file__).with_name("sandbox_worker.py"), 4)


class TemplateFailure(InvalidRequest):
    pass


def render(source: str, variables: Json | None) -> str:
    """It blocks. Without variables, it only checks the syntax."""
    try:
        worked, text = _WORKERS.ask(source, variables)
    except Overwhelmed as error:
        raise TemplateFailure(f"the chat template fails: {error}") from None
    if not worked:
        raise TemplateFailure(f"the chat template fails: {text}")
    return str(text)
