"""A remote model's headers without its weights, so that it can be judged before a download."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from moesplit.errors import MoesplitError, Unavailable
from moesplit.hub.repository import Repository
from moesplit.weights.checkpoint import Checkpoint
from moesplit.weights.gguf_header import MAX_HEADER_BYTES, BadHeader, CutShort, parse_header

_FIRST_BYTES = 1 << 16


@contextmanager
def remote_headers(repository: Repository, files: Sequence[str]) -> Iterator[Path]:
    """The first of sparse files that have zeros for weights."""
    repository.size(files)
    with tempfile.TemporaryDirectory(prefix="moesplit-") as folder:

        def fetch(file: str) -> Path:
            size = repository.sizes[file]
            data = b""
            path = Path(folder, Path(file).name)
            is_whole = _is_whole_safetensors if file.endswith(".safetensors") else _is_whole_gguf
            while len(data) < size and not is_whole(data, size):
                data += repository.fetch_range(
                    file, len(data), min(size, 4 * len(data) or _FIRST_BYTES)
                )
            path.write_bytes(data)
            os.truncate(path, size)
            return path

        try:
            with ThreadPoolExecutor(8) as pool:
                paths = list(pool.map(fetch, files))
        except OSError as error:
            raise Unavailable(f"cannot keep the headers in {folder}: {error.strerror}") from None
        try:
            yield paths[0]
        except MoesplitError as error:
            problem = str(error).replace(f"{folder}/", f"{repository.name}: ")
            raise MoesplitError(problem.replace(folder, str(repository.name))) from None


def _is_whole_safetensors(data: bytes, file_size: int) -> bool:
    return bool(data) and len(data) >= 8 + min(int.from_bytes(data[:8], "little"), MAX_HEADER_BYTES)


def _is_whole_gguf(data: bytes, file_size: int) -> bool:
    """What is wrong in other ways is left for opening the file to report."""
    try:
        return bool(data) and bool(parse_header(data, file_size))
    except BadHeader as error:
        return not isinstance(error, CutShort) or len(data) > MAX_HEADER_BYTES


def open_servable(path: Path) -> Checkpoint:
    """Raises what the start of any service would."""
    # Only that service knows all that a model needs. It is slow to import, and seldom wanted here.
    from attention_service.preflight import check_servable

    checkpoint = Checkpoint.open_supported(path)
    check_servable(checkpoint)
    return checkpoint
