"""A script that renders chat templates, with the limits on time and memory that Jinja lacks.

Its environment is that of transformers, except that a template may change the lists that it is
given, as Kimi's do. They are copies.
"""

import json
import resource
import signal
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment

from moesplit.host.workers import answer_with

_CPU_S = 3
_MEMORY_BYTES = 1 << 30
_CHARACTERS = 48 << 20


class _Generation(Extension):
    """{% generation %} marks the assistant's text for training, and means nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(
            parser.parse_statements(("name:endgeneration",), drop_needle=True)
        )


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(
    value: object, ensure_ascii: bool = False, indent: int | None = None, **options: Any
) -> str:
    """Jinja's own would escape HTML and sort the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


@lru_cache(4)
def _compiled(source: str) -> jinja2.Template:
    extensions: list[Any] = ["jinja2.ext.loopcontrols", _Generation]
    environment = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters.update(tojson=_tojson, from_json=json.loads)
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(source)


def _render(source: str, variables: dict[str, Any] | None) -> tuple[bool, str]:
    """Whether it worked, and the text or the reason. Without variables it only compiles."""
    signal.setitimer(signal.ITIMER_PROF, _CPU_S)  # whose signal ends the process
    try:
        template = _compiled(source)
        text = "" if variables is None else template.render(variables)
        text.encode()
    except MemoryError:
        return False, f"it needs more than {_MEMORY_BYTES >> 30} GiB"
    except jinja2.TemplateSyntaxError as error:
        return False, f"line {error.lineno}: {error.message}"
    except Exception as error:  # a template is a program, and can fail in any way
        return False, ascii(str(error)[:500])[1:-1]
    return (True, text) if len(text) <= _CHARACTERS else (False, "its output is too long")


if __name__ == "__main__":
    with suppress(ValueError, OSError):  # it is lower already
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    answer_with(_render)
