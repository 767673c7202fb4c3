"""Turns the MODEL argument into a GGUF file, downloading and converting it if need be."""

import glob
import hashlib
import logging
import os
import re
from collections.abc import Callable
from pathlib import Path

from moesplit.errors import MoesplitError

log = logging.getLogger(__name__)

_CACHED_TYPE = "Q8_0"


def cache_folder() -> Path:
    if folder := os.environ.get("MOESPLIT_CACHE"):
        return Path(folder).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "moesplit"


def _is_hub_name(model: str) -> bool:
    looks_like_one = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model, re.ASCII)
    return bool(looks_like_one) and not model.lower().endswith(".gguf")


def _local(model: str) -> Path | None:
    """None for a Hugging Face name."""
    path = Path(os.path.expanduser(model)).absolute()  # noqa: PTH111, as Path's raises on ~nobody
    if model and os.path.exists(path):  # noqa: PTH110, as Path's raises on a name too long
        return path
    if _is_hub_name(model):
        return None
    if _is_hub_name(model.partition(":")[0]):
        raise MoesplitError(
            f"cannot pick a quantisation by name, as in {model}; "
            "download the GGUF file and name that"
        )
    raise MoesplitError(
        f"{model!r} does not exist; give a GGUF file, a folder, or a Hugging Face name"
    )


def checkpoint_folder(source: str) -> Path:
    """The folder of a safetensors checkpoint."""
    from moesplit.conversion.download import download

    return _local(source) or download(source)


def resolve_model(model: str) -> Path:
    path = _local(model)
    if path is None:
        return _converted(model.replace("/", "--"), model, lambda: checkpoint_folder(model))
    if not path.is_dir():
        return path
    files = sorted(file for file in path.glob("*.gguf") if not file.name.startswith("."))
    if len({re.sub(r"-\d{5}-of-\d{5}\.gguf$", "", file.name) for file in files}) > 1:
        names = ", ".join(file.name for file in files)
        raise MoesplitError(f"{path} holds several models; name one of {names}")
    if files:
        return files[0]
    if not any(path.glob("*.safetensors")):
        raise MoesplitError(f"{path} holds neither a .gguf file nor a .safetensors file")
    # A changed checkpoint gets a new name, and so is converted again in place of the old one.
    stamps = [
        (f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in path.iterdir() if f.is_file()
    ]
    stem = f"{path.name[:40]}-{_digest(path.resolve())}"
    current = _converted(f"{stem}-{_digest(sorted(stamps))}", path.name, lambda: path)
    for older in current.parent.glob(f"{glob.escape(stem)}-*"):
        if older.stem != current.stem:
            older.unlink(missing_ok=True)
    return current


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:10]


def _converted(stem: str, name: str, find_folder: Callable[[], Path]) -> Path:
    target = cache_folder() / f"{stem}-{_CACHED_TYPE}.gguf"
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
                convert(find_folder(), target, _CACHED_TYPE, name.rpartition("/")[2])
        finally:
            lock.release()
    log.info("using %s, converted to %s, from %s", name, _CACHED_TYPE, target)
    return target
