"""Turns a request's JSON into its dialect's fields. As a script, it does so for the large ones.

Parsing megabytes would hold the gateway's GIL.
"""

import math
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from starlette.exceptions import HTTPException

from gateway.errors import InvalidField
from gateway.json_shape import MAX_SCALARS
from moesplit.errors import ContextOverflow, InvalidRequest
from moesplit.host.workers import answer_with

MAX_DEPTH = 128
LEAST_TEXT_LIMIT = 4 << 20
_CHARACTERS_PER_TOKEN = 16  # no real text has as many
_USUAL_CHARACTERS_PER_TOKEN = 4
_ID_FIELDS = ("prompt", "tokens")
_INFINITIES = (math.inf, -math.inf)  # as 1e999 is read
_TOO_DEEP = f"the body is nested more than {MAX_DEPTH} deep"

B = TypeVar("B", bound=BaseModel)


def _count_scalars(value: object) -> int:
    """Raises InvalidRequest for what could not be written again."""
    scalars = 0
    level = [value]
    for _ in range(MAX_DEPTH):
        inner: list[Any] = []
        for each in level:
            if isinstance(each, dict | list):
                for item in each.values() if isinstance(each, dict) else each:
                    if isinstance(item, dict | list):
                        inner.append(item)
                    elif item in _INFINITIES:
                        raise InvalidRequest("Invalid JSON: a number is out of range")
                    elif not isinstance(item, str):
                        scalars += 1
        if not inner:
            return scalars
        level = inner
    raise InvalidRequest(_TOO_DEEP)


def parse(body: bytearray, kind: type[B]) -> B:
    """It empties the body."""
    try:
        value = from_json(body, allow_inf_nan=False)
    except ValueError as error:  # pydantic's parser has one error type, and no codes
        problem = _TOO_DEEP if "recursion" in str(error) else f"Invalid JSON: {error}"
        raise InvalidRequest(problem) from None
    finally:
        body.clear()
    scalars = _count_scalars(value)
    if scalars > MAX_SCALARS and isinstance(value, dict):
        scalars -= _count_scalars([value.get(name, "") for name in _ID_FIELDS])
    if scalars > MAX_SCALARS:
        raise HTTPException(413, f"a request can have at most {MAX_SCALARS} numbers besides ids")
    try:
        return kind.model_validate(value)
    except ValidationError as error:
        raise InvalidField.of(error) from None


def _characters(value: object) -> int:
    match value:
        case str():
            return len(value)
        case int():
            return value.bit_length() // 4 if value.bit_length() > 64 else 0
        case list():
            return sum(map(_characters, value))
        case dict():
            return _characters([*value, *value.values()])
        case BaseModel():
            fields = dict(value)
            fields.pop("image_url", None)
            if fields.get("type") in ("base64", "image"):
                fields.pop("data", None)
            prompts = fields.pop("prompt", "")  # each of these has a context of its own
            each = prompts if isinstance(prompts, list) else [prompts]
            return _characters(list(fields.values())) + max(map(_characters, each), default=0)
    return 0


def _longest_ids(parsed: BaseModel) -> int:
    prompt = getattr(parsed, "prompt", None)
    if not (isinstance(prompt, list) and prompt):
        return 0
    prompts = [prompt] if isinstance(prompt[0], int) else prompt
    return max((len(each) for each in prompts if isinstance(each, list)), default=0)


def _check_length(parsed: BaseModel, context_tokens: int) -> None:
    """Refuses what is far too long, before the gateway and the services copy it."""
    most = max(_CHARACTERS_PER_TOKEN * context_tokens, LEAST_TEXT_LIMIT)
    ids = _longest_ids(parsed)
    if ids > most // _CHARACTERS_PER_TOKEN:
        raise ContextOverflow(
            f"the prompt has {ids} tokens", prompt_tokens=ids, context_tokens=context_tokens
        )
    characters = _characters(parsed)
    if characters > most:
        raise ContextOverflow(
            f"the request has {characters} characters of text, and can have at most {most}",
            prompt_tokens=characters // _USUAL_CHARACTERS_PER_TOKEN,
            context_tokens=context_tokens,
        )


def _parse_large(body: bytearray, kind: type[B], context_tokens: int) -> B | Exception:
    try:
        parsed = parse(body, kind)
        _check_length(parsed, context_tokens)
    except (InvalidRequest, HTTPException) as error:
        return error.with_traceback(None)
    return parsed


if __name__ == "__main__":
    answer_with(_parse_large)
