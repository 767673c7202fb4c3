"""Turns the MODEL argument into a GGUF file, downloading and converting it if need be."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from moesplit.conversion import FILE_TYPES
from moesplit.conversion.cache import (
    CACHED_TYPE,
    cache_folder,
    cached,
    converted,
    converted_folder,
    folder_target,
)
from moesplit.errors import MoesplitError, Unavailable
from moesplit.weights.gguf_names import how_to_join, models_among

log = logging.getLogger(__name__)


def _is_hub_name(model: str) -> bool:
    name = re.fullmatch(r"(\w[\w.-]*/\w[\w.-]*)(:[\w./+-]+)?", model, re.ASCII)
    return name is not None and not name[1].lower().endswith(".gguf")


def local_path(model: str) -> Path | None:
    """None for a Hugging Face name."""
    path = Path(os.path.expanduser(model)).absolute()  # noqa: PTH111, as Path's raises on ~nobody
    if model and os.path.exists(path):  # noqa: PTH110, as Path's raises on a name too long
        return path
    if _is_hub_name(model):
        return None
    if model and os.path.islink(path):  # noqa: PTH114, likewise
        raise MoesplitError(f"{path} is a link to {path.readlink()}, which does not exist")
    raise MoesplitError(
        f"{model!r} does not exist; give a GGUF file, a folder, or a Hugging Face name"
    )


def resolve_model(model: str, holds_experts: bool = True, layers: range | None = None) -> Path:
    """`holds_experts` says that this machine's memory must have room for all of a download.

    With `layers`, a download leaves out the parts that have none of their experts.
    """
    path = local_path(model)
    if path is None:
        return _from_hub(*model.partition(":")[::2], holds_experts, layers)
    return (_gguf_in(path) or converted_folder(path)) if path.is_dir() else path


@contextmanager
def headers_of(model: str) -> Iterator[Path]:
    """As `resolve_model`, but it downloads only headers, and converts nothing."""
    from moesplit.hub.quantizations import choose_files
    from moesplit.hub.remote_headers import remote_headers
    from moesplit.hub.repository import Repository

    name, _, quant = model.partition(":")
    path = local_path(model)
    if path is None:
        path = _fetched_before(name, quant)
        if not path and models_among((repository := Repository.open(name)).sizes):
            with remote_headers(repository, choose_files(repository, quant)) as first:
                yield first
            return
    elif path.is_dir():
        path = _gguf_in(path) or folder_target(path)[1]
    if not (path and path.exists()):
        raise MoesplitError(
            f"{model} has no GGUF file yet; `moesplit serve` or `moesplit convert` makes one, "
            "or name a repository that has one"
        )
    yield path


def _fetched_before(name: str, quant: str) -> Path | None:
    kind = quant.upper() or CACHED_TYPE
    if kind in FILE_TYPES and (target := cached(name.replace("/", "--"), kind)).exists():
        log.info("using %s, converted to %s, from %s", name, kind, target)
        return target

    from moesplit.hub.quantizations import find_downloaded

    return find_downloaded(name, quant, loosely=False)


def _from_hub(name: str, quant: str, holds_experts: bool, layers: range | None) -> Path:
    if path := _fetched_before(name, quant):
        return path

    from moesplit.hub.quantizations import download_quantization, find_downloaded
    from moesplit.hub.repository import Repository
    from moesplit.hub.safetensors_download import download_checkpoint, has_checkpoint

    stem = name.replace("/", "--")
    kind = quant.upper() or CACHED_TYPE
    try:
        repository = Repository.open(name)
    except Unavailable:
        path = find_downloaded(name, quant, loosely=True)
        if not path:
            raise
        log.warning("cannot reach Hugging Face, so using %s", path)
        return path
    if models_among(repository.sizes) and (quant or not has_checkpoint(repository)):
        return download_quantization(repository, quant, holds_experts, layers)
    if joining := how_to_join(repository.sizes):
        raise MoesplitError(f"{name} has its files in pieces, to download by hand; {joining}")
    if not has_checkpoint(repository):
        raise MoesplitError(f"{name} holds neither GGUF files nor a safetensors checkpoint")
    if kind not in FILE_TYPES:
        raise MoesplitError(
            f"{name} has no GGUF files, and its checkpoint converts only to "
            f"{', '.join(FILE_TYPES)}; name one of those, or a repository that has {quant}"
        )
    return converted(
        cached(stem, kind),
        kind,
        name,
        lambda: download_checkpoint(repository, kind, cache_folder(), holds_experts),
    )


def _gguf_in(path: Path) -> Path | None:
    models = models_among(file.name for file in path.glob("*"))
    if not models and not any(path.glob("*.safetensors")):  # a clone has a folder for each model
        models = models_among(str(file.relative_to(path)) for file in path.glob("[!.]*/*"))
    if len(models) > 1:
        names = ", ".join(files[0] for files in models.values())
        raise MoesplitError(f"{path} holds several models; name one of {names}")
    for files in models.values():
        return path / files[0]
    if not any(path.glob("*.safetensors")):
        joining = how_to_join(file.name for file in path.glob("*"))
        raise MoesplitError(
            f"{path} holds neither a GGUF model nor a .safetensors file"
            + f"; {joining}" * bool(joining)
        )
    return None
