"""Turns the MODEL argument into a GGUF file, downloading and converting it if need be."""

import logging
import os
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
from moesplit.hub.names import HubName
from moesplit.weights.gguf_names import how_to_join, models_among

log = logging.getLogger(__name__)


def locate(model: str) -> Path | HubName:
    path = Path(os.path.expanduser(model)).absolute()  # noqa: PTH111, as Path's raises on ~nobody
    if model and os.path.exists(path):  # noqa: PTH110, as Path's raises on a name too long
        return path
    if name := HubName.parse(model):
        return name
    if model and os.path.islink(path):  # noqa: PTH114, likewise
        raise MoesplitError(f"{path} is a link to {path.readlink()}, which does not exist")
    raise MoesplitError(
        f"{model!r} does not exist; give a GGUF file, a folder, or a Hugging Face name, "
        "as NAME[@REVISION][:QUANT]"
    )


def resolve_model(model: str, holds_experts: bool = True, layers: range | None = None) -> Path:
    """`holds_experts` says that this machine's memory must have room for all of a download.

    With `layers`, a download leaves out the parts that have none of their experts.
    """
    path = locate(model)
    if isinstance(path, HubName):
        return _from_hub(path, holds_experts, layers)
    return (_gguf_in(path) or converted_folder(path)) if path.is_dir() else path


@contextmanager
def headers_of(model: str) -> Iterator[Path]:
    """As `resolve_model`, but it downloads only headers, and converts nothing."""
    from moesplit.hub.quantizations import choose_files, companions_of
    from moesplit.hub.remote_headers import remote_headers
    from moesplit.hub.repository import Repository

    place = locate(model)
    if isinstance(place, HubName):
        path = _fetched_before(place)
        repository = None if path else Repository.open(place)
        if repository and models_among(repository.sizes):
            files = choose_files(repository)
            with remote_headers(repository, files + companions_of(repository, files)) as first:
                yield first
            return
    else:
        path = (_gguf_in(place) or folder_target(place)[1]) if place.is_dir() else place
    if not (path and path.exists()):
        raise MoesplitError(
            f"{model} has no GGUF file yet; `moesplit serve` or `moesplit convert` makes one, "
            "or name a repository that has one"
        )
    yield path


def _conversion_of(name: HubName, commit: str | None) -> Path:
    stem = name.repository.replace("/", "--") + (f"@{commit}" if name.revision else "")
    return cached(stem, name.quant.upper() or CACHED_TYPE)


def _fetched_before(name: HubName, layers: range | None = None) -> Path | None:
    commit = None
    if name.revision:
        from moesplit.hub.downloads import known_commit

        commit = known_commit(name)
    kind = name.quant.upper() or CACHED_TYPE
    target = _conversion_of(name, commit)
    if kind in FILE_TYPES and target.exists():
        log.info("using %s, converted to %s, from %s", name, kind, target)
        return target

    from moesplit.hub.quantizations import find_downloaded

    path = find_downloaded(name, loosely=False, layers=layers)
    if path:
        log.info("using %s, as downloaded to %s", name, path)  # which names its commit
    return path


def _from_hub(name: HubName, holds_experts: bool, layers: range | None) -> Path:
    if path := _fetched_before(name, layers):
        return path

    from moesplit.hub.calls import ATTEMPTS
    from moesplit.hub.quantizations import download_quantization, find_downloaded
    from moesplit.hub.repository import Repository
    from moesplit.hub.safetensors_download import download_checkpoint, has_checkpoint

    quant = name.quant
    kind = quant.upper() or CACHED_TYPE
    fallback = find_downloaded(name, loosely=True, layers=layers)
    try:
        repository = Repository.open(name, 1 if fallback else ATTEMPTS)
    except Unavailable:
        if not fallback:
            raise
        log.warning("cannot reach Hugging Face, so using %s", fallback)
        return fallback
    if models_among(repository.sizes) and (quant or not has_checkpoint(repository)):
        return download_quantization(repository, holds_experts, layers)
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
        _conversion_of(name, repository.commit),
        kind,
        name.repository,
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
