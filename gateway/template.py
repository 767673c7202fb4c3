"""Renders a chat template into prompt pieces, keeping users' text apart from the template's."""

import json
import re
import secrets
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from moesplit.errors import InvalidRequest
from moesplit.spellings import any_of
from moesplit.v1 import inference_pb2 as pb


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own would escape HTML and sort the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    def __init__(self, info: pb.GetModelInfoResponse) -> None:
        self._info = info
        self._controls = any_of(token.spelling.decode() for token in info.control_tokens)

    @cached_property
    def _template(self) -> jinja2.Template:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _tojson
        environment.globals["raise_exception"] = _raise_exception
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        return environment.from_string(self._info.chat_template)

    def render(self, messages: Sequence[tuple[str, str]]) -> list[pb.Piece]:
        """Takes roles and their text.

        A control token that a message spells goes through the template as a word that nobody can
        guess, and comes out as a piece of literal text.
        """
        if not self._info.chat_template:
            raise InvalidRequest("this model has no chat template; use /v1/completions")
        secret = secrets.token_hex(16)
        numbers: dict[str, int] = {}

        def hide(match: re.Match[str]) -> str:
            return f"{secret}{numbers.setdefault(match[0], len(numbers))}z"

        hidden = [
            {"role": role, "content": self._controls.sub(hide, text)} for role, text in messages
        ]
        try:
            rendered = self._template.render(
                messages=hidden,
                add_generation_prompt=True,
                bos_token=self._info.bos_token,
                eos_token=self._info.eos_token,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise InvalidRequest(
                f"the model's chat template refused the messages: {error}"
            ) from None
        spellings = list(numbers)
        return [
            pb.Piece(text=spellings[int(part)]) if index % 2 else pb.Piece(markup=part)
            for index, part in enumerate(re.split(f"{secret}([0-9]+)z", rendered))
            if part
        ]
