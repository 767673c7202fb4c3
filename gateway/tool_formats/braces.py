"""Gemma's arguments: like JSON, with bare keys, and strings as they are between two tokens."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

QUOTE = '<|"|>'


def in_order(keys: Iterable[str]) -> list[str]:
    """As the template sorts them, in declarations and in calls."""
    return sorted(keys, key=str.lower)


@dataclass(frozen=True, slots=True)
class Braces:
    markers = (QUOTE,)

    def write(self, value: Any) -> str:
        match value:
            case str():
                return f"{QUOTE}{value}{QUOTE}"
            case list():
                return f"[{','.join(map(self.write, value))}]"
            case dict():
                return f"{{{','.join(f'{k}:{self.write(value[k])}' for k in in_order(value))}}}"
        return json.dumps(value)
