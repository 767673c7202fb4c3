"""Maps every failure to an HTTP status and OpenAI's error body."""

from pydantic import ValidationError
from starlette.exceptions import HTTPException

from gateway.replies import Json
from moesplit.errors import ContextOverflow, InvalidRequest, MoesplitError, Overloaded, Unavailable

EXPECTED = (MoesplitError, ValidationError, HTTPException)


def describe(error: Exception) -> tuple[int, Json]:
    message, param, code = str(error), None, None
    match error:
        case ValidationError():
            problems = error.errors(include_input=False, include_url=False)
            first = max(problems, key=lambda problem: len(problem["loc"]))  # the most exact
            # Drops the names of types that pydantic puts among those of fields.
            path = [str(part) for part in first["loc"] if part != "str" and "[" not in str(part)]
            param = ".".join(path) or None
            problem = first["msg"].removeprefix("Value error, ")
            status, message = 400, f"{param}: {problem}" if param else problem
        case ContextOverflow():
            status, code = 400, "context_length_exceeded"
        case InvalidRequest():
            status = 400
        case Overloaded():
            status = 429
        case Unavailable():
            status = 503
        case HTTPException():
            status, message = error.status_code, error.detail
            code = "invalid_api_key" if status == 401 else None
        case _:
            status = 500
    kind = "server_error" if status >= 500 or status == 429 else "invalid_request_error"
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}
