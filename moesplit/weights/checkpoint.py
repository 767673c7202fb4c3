"""A GGUF model on disk: its metadata, and its tensors mapped into memory."""

import copy
import math
import mmap
import stat
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from moesplit import _kernels
from moesplit.errors import MoesplitError
from moesplit.weights.architectures import why_unsupported
from moesplit.weights.gguf_header import BadHeader, Header, parse_header
from moesplit.weights.gguf_names import how_to_join, parts_of
from moesplit.weights.metadata import ANOTHER_FILE, Metadata
from moesplit.weights.model_file import ModelFile
from moesplit.weights.tensors import Tensor


def _open(path: Path) -> tuple[ModelFile, mmap.mmap, Header]:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise BadHeader("is not a regular file; name a GGUF file")
        if joining := how_to_join([path.name]):
            raise BadHeader(f"is only a piece of a GGUF file; {joining}")
        file = ModelFile(path)
        if not file.size:
            parse_header(b"", 0)
        mapping = mmap.mmap(file.descriptor, 0, access=mmap.ACCESS_READ)
        return file, mapping, parse_header(mapping, len(mapping))
    except OSError as error:
        raise MoesplitError(f"cannot read {path}: {error.strerror}") from None
    except BadHeader as error:
        raise MoesplitError(f"{path} {error}") from None


class Checkpoint(Metadata):
    # Ollama's files have the towers for images and sound, and a prediction block, beside the model.
    ignored_parts: ClassVar[tuple[str, ...]] = ("v.", "a.", "mm.", "mtp.")

    def __init__(self, path: Path, lazily: bool = False) -> None:
        """`lazily` opens the parts after the first only as `seek` needs them."""
        self.tensors: dict[str, Tensor] = {}
        self.files: dict[Path, ModelFile] = {}  # the parts that are open
        self.header_bytes: dict[Path, int] = {}
        self._parts = parts_of(path)
        self._unopened = set(range(1, len(self._parts)))
        self._failures: list[MoesplitError] = []
        super().__init__(path, self._open_part(0))
        while self._unopened and not lazily:
            self._open_part(min(self._unopened))

    @classmethod
    def open_supported(cls, path: Path, lazily: bool = False) -> "Checkpoint":
        """Opens a model, or says at once why it cannot be served."""
        self = cls(path, lazily)
        if problem := why_unsupported(self.metadata, self.tensors):
            raise self.error(problem)
        return self

    def _lists_prediction_blocks(self) -> bool:
        if self.architecture != "deepseek4":
            return True
        # Its converter counts them only in a file that has them.
        return f"blk.{self.size('block_count') - 1}.nextn.eh_proj.weight" in self.tensors

    def adopt(self, other: "Checkpoint", names: Mapping[str, str]) -> None:
        """Takes tensors from a file that goes with the model, by their new names and their old."""
        self.tensors |= {new: replace(other.tensors[old], name=new) for new, old in names.items()}
        self.files |= other.files
        self.header_bytes |= other.header_bytes

    def copy(self) -> "Checkpoint":
        """It shares the open files."""
        twin = copy.copy(self)
        for name in ("metadata", "tensors", "files", "header_bytes", "_unopened", "_failures"):
            setattr(twin, name, getattr(self, name).copy())
        return twin

    def _open_part(self, index: int) -> dict[str, Any]:
        self._unopened.discard(index)
        path = self._parts[index]
        count = len(self._parts)
        if count > 1 and not path.exists():
            raise MoesplitError(
                f"{path} is missing; download all {count} parts of the model into one folder"
            )
        file, mapping, header = _open(path)
        claim = header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1
        if claim != (index, count):
            raise MoesplitError(
                f"{path} says that it is split number {claim[0]!r:.10} (from 0) of "
                f"{claim[1]!r:.10}, which its name does not; give each part its original name, "
                "such as NAME-00001-of-00003.gguf"
            )
        self.files[path] = file
        self.header_bytes[path] = min((each.offset for each in header.tensors), default=file.size)
        types = _kernels.tensor_types()
        for record in header.tensors:
            if record.name.startswith(self.ignored_parts):
                continue
            if record.type not in types and not (record.type == "I32" and "tid2eid" in record.name):
                raise MoesplitError(
                    f"{path} stores {record.name!r} in the unsupported tensor type {record.type}; "
                    f"use a quantisation made of {', '.join(types)}"
                )
            if record.name in self.tensors:
                raise MoesplitError(
                    f"{path} repeats the tensor {record.name!r}; download the model again"
                )
            data = np.frombuffer(mapping, np.uint8, record.nbytes, record.offset)
            rows = data.reshape(math.prod(record.shape[:-1]), -1)
            self.tensors[record.name] = Tensor(
                path, record.name, record.type, record.shape, record.offset, rows, mapping
            )
        return header.metadata

    def seek(self, layer: int, *names: str) -> None:
        """Opens parts, the likeliest first, until one of these tensors of a layer is known.

        Only a tensor that is in none of the others makes a missing or damaged part an error.
        """
        guess = (layer + 0.5) / self.size("block_count") * len(self._parts) - 0.5
        while self.tensors.keys().isdisjoint(names):
            if not self._unopened:
                if self._failures:
                    raise MoesplitError(
                        f"no part that can be read has {names[0]}: {self._failures[0]}"
                    )
                return
            try:
                self._open_part(min(self._unopened, key=lambda index: abs(index - guess)))
            except MoesplitError as error:
                self._failures.append(error)

    def tensor(self, name: str, *shape: int | None) -> Tensor:
        """A tensor that must have this shape. None stands for any size."""
        tensor = self.tensors.get(name)
        if tensor is None:
            raise self.error(f"lacks the tensor {name}, so it is not whole; {ANOTHER_FILE}")
        actual = (1,) * len(shape) + tensor.shape  # writers keep or drop leading sizes of 1
        extra = actual[: -len(shape)]
        actual = actual[-len(shape) :]
        if math.prod(extra) != 1 or any(
            wanted not in (None, size) for wanted, size in zip(shape, actual, strict=True)
        ):
            raise self.error(f"has {name} in the shape {tensor.shape}, not {shape}; {ANOTHER_FILE}")
        return replace(tensor, shape=actual)

    def scale_of(self, name: str, count: int = 1) -> Tensor | None:
        """The factor on the products of a matrix, or of each of a stack's, if there is one."""
        tensor = self.tensors.get(f"{name}.scale")
        if tensor and math.prod(tensor.shape) not in (1, count):
            raise self.unknown_tensor(tensor.name)
        return tensor

    def unknown_tensor(self, name: str) -> MoesplitError:
        """Ignoring a tensor, such as a scale, would give wrong answers without a sign."""
        remedy = (
            "use a standard quantisation such as Q4_K_M"
            if name.endswith("scale")
            else "run it with another engine"
        )
        return self.error(
            f"has the tensor {name!r}, which moesplit does not know in a {self.architecture} "
            f"model; {remedy}"
        )
