"""Reads rows of a checkpoint's tensors from its safetensors files."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from moesplit.arrays import Floats
from moesplit.conversion.settings import JsonFile
from moesplit.errors import MoesplitError

INDEX = "model.safetensors.index.json"

_FLOATS = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
_BYTES = ("U8", "I8", "F8_E8M0")
_INTEGERS = {"I32": np.int32, "I64": np.int64}
_DTYPES: dict[str, Any] = _FLOATS | _INTEGERS | dict.fromkeys([*_BYTES, "F8_E4M3"], np.uint8)
_FP8_VALUES = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)


def indexed_files(index: JsonFile) -> list[str]:
    return sorted({Path(str(name)).name for name in index.get("weight_map", dict).values()})


@dataclass(frozen=True, slots=True)
class _Entry:
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]


def _entries_of(path: Path) -> dict[str, _Entry]:
    """The library checks that the tensors fill the end of the file, so their sizes place them."""
    try:
        with safe_open(path, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            found = {
                name: (s.get_dtype(), tuple(s.get_shape() or [1])) for name, s in slices.items()
            }
        offset = path.stat().st_size
    except (OSError, SafetensorError) as error:
        raise MoesplitError(
            f"{path} is missing, truncated or damaged ({error}); download it again, "
            "or run `git lfs pull` in a clone"
        ) from None
    entries = {}
    for name, (dtype, shape) in reversed(found.items()):
        if dtype not in _DTYPES:
            raise MoesplitError(
                f"{path} stores {name!r} as {dtype}; convert a checkpoint in BF16, F16, F32, "
                "block-scaled FP8 or MXFP4"
            )
        offset -= math.prod(shape) * np.dtype(_DTYPES[dtype]).itemsize
        entries[name] = _Entry(path, offset, dtype, shape)
    return entries


class Shards:
    """Nothing is mapped, so memory holds only the rows that are asked for."""

    def __init__(self, folder: Path, config: JsonFile) -> None:
        self._folder = folder
        self._tile: Any = config.get("quantization_config", dict, {}).get("weight_block_size")
        if (folder / INDEX).exists():
            files = [folder / name for name in indexed_files(JsonFile.read(folder / INDEX))]
        else:
            files = sorted(folder.glob("model*.safetensors")) or sorted(
                folder.glob("*.safetensors")
            )
        self._entries = {name: e for path in files for name, e in _entries_of(path).items()}
        self.unused = set(self._entries)

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def rename(self, new_name: Callable[[str], str]) -> None:
        self._entries = {new_name(name): entry for name, entry in self._entries.items()}
        self.unused = set(map(new_name, self.unused))

    def shape(self, name: str) -> tuple[int, ...]:
        return self._entry(name).shape

    def holds_bytes(self, name: str) -> bool:
        return self._entry(name).dtype in _BYTES

    def integers(self, name: str, count: int) -> list[int]:
        """A short list, read now."""
        self.claim(name, (count,))
        return [int(value) for value in self.raw(name, 0, 1)[0]]

    def _entry(self, name: str) -> _Entry:
        if name not in self._entries:
            raise MoesplitError(f"{self._folder} lacks the tensor {name}")
        return self._entries[name]

    def skip(self, names: Iterable[str]) -> None:
        self.unused.difference_update(list(names))

    def claim(self, name: str, shape: tuple[int, ...], as_bytes: bool = False) -> None:
        """Checks that a tensor is there, before any is converted."""
        entry = self._entry(name)
        if entry.shape != shape:
            raise MoesplitError(
                f"{self._folder} has {name} in the shape {entry.shape}, "
                f"but config.json implies {shape}"
            )
        if as_bytes != (entry.dtype in _BYTES):
            raise MoesplitError(
                f"{entry.path} stores {name!r} as {entry.dtype}, which does not fit"
            )
        self.unused.discard(name)
        if entry.dtype == "F8_E4M3":
            match self._tile, shape:
                case [int(high), int(wide)], (*count, rows, columns) if min(high, wide) > 0:
                    scales = f"{name}_scale_inv"
                    tiles = *count, -(-rows // high), -(-columns // wide)
                    self.claim(scales, tiles, as_bytes=self.holds_bytes(scales))
                case _:
                    raise MoesplitError(
                        f"{entry.path} stores {name!r} as FP8 without a weight_block_size in "
                        "config.json; only block-scaled FP8 can be converted"
                    )

    def raw(self, name: str, first: int, end: int) -> NDArray[Any]:
        """Rows [first, end), counted over all dimensions but the last."""
        entry = self._entries[name]
        dtype = np.dtype(_DTYPES[entry.dtype])
        columns = entry.shape[-1]
        offset = entry.offset + first * columns * dtype.itemsize
        count = (end - first) * columns
        try:
            return np.fromfile(entry.path, dtype, count, offset=offset).reshape(
                end - first, columns
            )
        except (OSError, ValueError) as error:
            raise MoesplitError(f"cannot read {name} from {entry.path}: {error}") from None

    def floats(self, name: str, first: int, end: int) -> Floats:
        entry = self._entries[name]
        data = self.raw(name, first, end)
        if entry.dtype in _FLOATS or entry.dtype in _INTEGERS:
            return data.astype(np.float32, copy=False)
        if entry.dtype in _BYTES:  # the scales of tiles, as powers of two
            return np.ldexp(np.float32(1), data.astype(np.int32) - 127)
        (high, wide) = self._tile
        (rows, columns) = entry.shape[-2:]
        matrices, within = np.divmod(np.arange(first, end), rows)
        tiles = matrices * -(-rows // high) + within // high
        scales = self.floats(f"{name}_scale_inv", tiles[0], tiles[-1] + 1)
        values: Floats = _FP8_VALUES[data] * scales[tiles - tiles[0]][:, np.arange(columns) // wide]
        return values
