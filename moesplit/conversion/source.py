"""Reads a checkpoint's folder: its JSON files and its tensors."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import ml_dtypes  # noqa: F401, since importing it teaches numpy and safetensors bfloat16
import numpy as np
from safetensors import SafetensorError, safe_open

from moesplit.arrays import Floats
from moesplit.errors import MoesplitError

T = TypeVar("T")


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise MoesplitError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise MoesplitError(f"{path} is not UTF-8 text") from None


@dataclass(frozen=True, slots=True)
class JsonFile:
    path: Path
    values: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> "JsonFile":
        try:
            values = json.loads(read_text(path))
        except json.JSONDecodeError as error:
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

    def size(self, key: str, default: int | None = None) -> int:
        if not 0 < (value := self.get(key, int, default)) < 1 << 32:
            raise self.error(f"has {value} for {key!r}, which must be a positive size")
        return value

    def error(self, problem: str) -> MoesplitError:
        return MoesplitError(f"{self.path} {problem}")


class Safetensors:
    """A checkpoint's tensors, read one at a time."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        index = folder / "model.safetensors.index.json"
        if index.exists():
            names = set(JsonFile.read(index).get("weight_map", dict).values())
            files = [folder / Path(str(name)).name for name in sorted(names)]
        else:
            files = sorted(folder.glob("*.safetensors"))
        self._entries: dict[str, tuple[Path, tuple[int, ...]]] = {}
        for path in files:
            try:
                with safe_open(path, "numpy") as file:
                    for name in file.keys():  # noqa: SIM118, as it is no dict
                        entry = file.get_slice(name)
                        if entry.get_dtype() not in ("BF16", "F16", "F32"):
                            raise MoesplitError(
                                f"{path} stores {name!r} as {entry.get_dtype()}; only BF16, F16 "
                                "and F32 can be converted"
                            )
                        self._entries[name] = path, tuple(entry.get_shape())
            except (OSError, SafetensorError) as error:
                raise MoesplitError(f"{path} is missing, truncated or damaged: {error}") from None
        self.unused = set(self._entries)

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def claim(self, name: str, shape: tuple[int, ...]) -> None:
        """Checks that a tensor is there, before any is converted."""
        if name not in self._entries:
            raise MoesplitError(f"{self._folder} lacks the tensor {name}")
        if (actual := self._entries[name][1]) != shape:
            raise MoesplitError(
                f"{self._folder} has {name} in the shape {actual}, but config.json implies {shape}"
            )
        self.unused.discard(name)

    def read(self, name: str, index: tuple[int | slice, ...] = ()) -> Floats:
        # Opened each time, so that what has been read does not stay mapped.
        with safe_open(self._entries[name][0], "numpy") as file:
            return np.asarray(file.get_slice(name)[index or slice(None)], np.float32)
