"""Reads a checkpoint's text and JSON files."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from moesplit.errors import MoesplitError
from moesplit.text.text_files import read_text

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class JsonFile:
    path: Path
    values: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> "JsonFile":
        try:
            values = json.loads(read_text(path))
        except (ValueError, RecursionError) as error:
            raise MoesplitError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(values, dict):
            raise MoesplitError(f"{path} does not hold a JSON object")
        return cls(path, values)

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """A value, which is required if there is no default. Null counts as absent."""
        value = default if self.values.get(key) is None else self.values[key]
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind:
            raise self.error(
                f"needs a value of type {kind.__name__} for {key!r}, not {value!r:.40}"
            )
        return value

    def section(self, key: str) -> "JsonFile":
        """A nested object, which is empty if absent."""
        return JsonFile(self.path, self.get(key, dict, {}))

    def size(self, key: str, default: int | None = None) -> int:
        if not 0 < (value := self.get(key, int, default)) < 1 << 32:
            raise self.error(f"has {value} for {key!r}, which must be a positive size")
        return value

    def count(self, key: str, default: int = 0) -> int:
        """A size that may be 0."""
        return self.size(key, default) if self.get(key, int, default) else 0

    def require(self, key: str, *allowed: object) -> None:
        """For a setting that GGUF cannot record. Absent or null counts as the first value."""
        value = self.values.get(key)
        if value is not None and value not in allowed:
            raise self.error(f"has {value!r:.40} for {key!r}; only {allowed[0]!r} can be converted")

    def error(self, problem: str) -> MoesplitError:
        return MoesplitError(f"{self.path} {problem}")
