"""Where converted models are kept, so that each is converted once."""

import glob
import hashlib
import logging
import os
from collections.abc import Callable
from pathlib import Path

from moesplit.errors import MoesplitError

log = logging.getLogger(__name__)

CACHED_TYPE = "Q8_0"


def cache_folder() -> Path:
    if folder := os.environ.get("MOESPLIT_CACHE"):
        return Path(folder).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "moesplit"


def folder_target(path: Path) -> tuple[str, Path]:
    """What all conversions of a folder start with, and the file for its present contents."""
    stamps = [
        (f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in path.iterdir() if f.is_file()
    ]
    stem = f"{path.name[:40]}-{_digest(path.resolve())}"
    return stem, cached(f"{stem}-{_digest(sorted(stamps))}", CACHED_TYPE)


def converted_folder(path: Path) -> Path:
    """A changed checkpoint gets a new name, and so is converted again in place of the old one."""
    stem, current = folder_target(path)
    converted(current, CACHED_TYPE, path.name, lambda: path)
    for older in current.parent.glob(f"*{glob.escape(stem)}-*"):  # with the files beside it
        if not older.stem.endswith(current.stem):
            older.unlink(missing_ok=True)
    return current


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:10]


def cached(stem: str, kind: str) -> Path:
    return cache_folder() / f"{stem}-{kind}.gguf"


def converted(target: Path, kind: str, name: str, find_folder: Callable[[], Path]) -> Path:
    if not target.exists():
        from filelock import FileLock, Timeout

        from moesplit.conversion.writer import convert

        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            lock = FileLock(target.with_suffix(".lock"))
            try:
                lock.acquire(blocking=False)
            except Timeout:
                log.info("waiting for another process to convert %s", name)
                lock.acquire()
        except OSError as error:
            raise MoesplitError(
                f"cannot write to {target.parent}: {error.strerror}; set MOESPLIT_CACHE"
            ) from None
        try:
            if not target.exists():
                convert(find_folder(), target, kind, name.rpartition("/")[2])
        finally:
            lock.release()
    log.info("using %s, converted to %s, from %s", name, kind, target)
    return target
