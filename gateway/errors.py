"""Maps every failure to an HTTP status, and to the error body of OpenAI or of Anthropic."""

import re

from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from gateway.conversation import Json
from moesplit.errors import ContextOverflow, InvalidRequest, MoesplitError, Overloaded, Unavailable


class UnknownModel(MoesplitError):
    code = 5  # NOT_FOUND


EXPECTED = (MoesplitError, ValidationError, HTTPException)
ANTHROPIC_PATH = "/v1/messages"

_RETRY_AFTER_S = {429: 2, 503: 5}
_STATUSES = {
    UnknownModel: 404,
    ValidationError: 400,
    InvalidRequest: 400,
    Overloaded: 429,
    Unavailable: 503,
}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "api_error",
}
_FIELD = re.compile(r"[a-z_0-9]+")  # unlike the names of types that pydantic puts among them


def status_of(error: Exception) -> int:
    if isinstance(error, HTTPException):
        return error.status_code
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)


def _fields(place: tuple[int | str, ...]) -> list[str]:
    return [str(part) for part in place if part != "str" and _FIELD.fullmatch(str(part))]


class InvalidField(InvalidRequest):
    """All that is reported of a ValidationError, which also holds the whole input."""

    param: str | None = None
    openai_code: str | None = None

    @classmethod
    def of(cls, error: ValidationError) -> "InvalidField":
        message, param = _explained(error)
        invalid = cls(message)
        invalid.param = param
        return invalid


def _explained(error: Exception) -> tuple[str, str | None]:
    """The message, and the field that it is about."""
    if isinstance(error, InvalidField):
        return str(error), error.param
    if not isinstance(error, ValidationError):
        return error.detail if isinstance(error, HTTPException) else str(error), None
    first = max(  # of the ways in which a union fails, the one that came furthest
        error.errors(include_input=False, include_url=False),
        key=lambda problem: (len(_fields(problem["loc"])), "_type" not in problem["type"]),
    )
    param = ".".join(_fields(first["loc"]))[:200]
    problem = first["msg"].removeprefix("Value error, ")
    problem = "Input should be an object" if first["type"] == "model_type" else problem
    return f"{param}: {problem}" if param else problem, param or None


def openai_body(error: Exception) -> Json:
    (message, param) = _explained(error)
    status = status_of(error)
    code = "invalid_api_key" if status == 401 else None
    if isinstance(error, UnknownModel):
        code = "model_not_found"
    if isinstance(error, InvalidField):
        code = error.openai_code
    if isinstance(error, ContextOverflow):  # by these words, clients know to shorten the chat
        message = f"This model's maximum context length is {error.context_tokens} tokens: {error}"
        code = "context_length_exceeded"
    kind = "server_error" if status >= 500 or status == 429 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def anthropic_body(error: Exception) -> Json:
    message = _explained(error)[0]
    if isinstance(error, ContextOverflow):  # likewise
        tokens = error.prompt_tokens
        context = error.context_tokens
        most = context - 1 if tokens == context else context
        message = f"prompt is too long: {tokens} tokens > {most} maximum"
    return {
        "type": "error",
        "error": {
            "type": _ANTHROPIC_TYPES.get(status_of(error), "invalid_request_error"),
            "message": message,
        },
    }


def response_for(error: Exception, path: str) -> JSONResponse:
    body = anthropic_body(error) if path.startswith(ANTHROPIC_PATH) else openai_body(error)
    status = status_of(error)
    headers = dict(getattr(error, "headers", None) or {})
    if status in _RETRY_AFTER_S:
        headers["Retry-After"] = str(_RETRY_AFTER_S[status])
    return JSONResponse(body, status, headers)
