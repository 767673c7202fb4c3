"""Picks one of a repository's GGUF models by the QUANT in `NAME:QUANT`, and downloads it."""

import logging
import re
from collections.abc import Iterable
from pathlib import Path, PurePath

from moesplit.errors import MoesplitError
from moesplit.hub.downloads import downloaded_files
from moesplit.hub.names import HubName
from moesplit.hub.remote_headers import open_servable, remote_headers
from moesplit.hub.repository import DownloadRequirements, NoRanges, Repository
from moesplit.sizes import show_size
from moesplit.weights.checkpoint import Checkpoint
from moesplit.weights.companions import NGRAM_TABLE, find_companion
from moesplit.weights.expert_layers import ExpertLayer
from moesplit.weights.gguf_names import (
    companion_among,
    how_to_join,
    models_among,
    part_names,
    tag_of,
)

log = logging.getLogger(__name__)


def _labelled(names: Iterable[str]) -> dict[str, list[str]]:
    """Each model's files, by its quantisation where that tells it apart, and else by its name."""
    models = models_among(names)
    tags = [tag_of(stem) or PurePath(stem).name for stem in models]
    folded = [tag.lower() for tag in tags]
    return {
        tag if folded.count(tag.lower()) == 1 else stem: files
        for tag, (stem, files) in zip(tags, models.items(), strict=True)
    }


def _matches(models: dict[str, list[str]], quant: str, loosely: bool = True) -> list[str]:
    wanted = quant.lower()
    exact = [
        label
        for label, files in models.items()
        if wanted in (label.lower(), *(file.lower() for file in files))
    ]
    ending = re.compile(rf"(^|[-_./]){re.escape(wanted)}$")
    return exact or [label for label in models if loosely and ending.search(label.lower())]


def _has_layers(first: Path, layers: range) -> bool:
    try:
        checkpoint = Checkpoint.open_supported(first, lazily=True)
        for index in set(layers) & set(checkpoint.moe_layers):
            ExpertLayer.find(checkpoint, index)
    except MoesplitError:
        return False
    return True


def find_downloaded(name: HubName, loosely: bool, layers: range | None = None) -> Path | None:
    """The first part, if an earlier download of just this model is whole, or has these layers.

    A loose match among the few that are here might not be the repository's best one.
    """
    files = downloaded_files(name)
    models = _labelled(files)
    labels = _matches(models, name.quant, loosely) if name.quant else list(models) * loosely
    first = files.get(models[labels[0]][0]) if len(labels) == 1 else None
    if first is None:
        return None
    is_whole = all(first.with_name(part).exists() for part in part_names(first.name))
    if "no-ple-" in first.name.lower() and not find_companion(first, "ple"):
        is_whole = False
    return first if is_whole or (layers and _has_layers(first, layers)) else None


def _choices(repository: Repository) -> str:
    models = _labelled(repository.sizes)
    sizes = {label: sum(repository.sizes.get(f, 0) for f in models[label]) for label in models}
    listing = ", ".join(
        f"{label} ({show_size(sizes[label])})" for label in sorted(sizes, key=sizes.__getitem__)
    )
    return f"one of these as {repository.name}:QUANT: {listing}"


def choose_files(repository: Repository) -> list[str]:
    quant = repository.name.quant
    models = _labelled(repository.sizes)
    joining = how_to_join(repository.sizes)
    labels = _matches(models, quant) if quant else list(models)
    if len(labels) == 1 and (quant or not joining):
        return models[labels[0]]
    problem = "several quantisations" if labels else f"no {quant}"
    pieces = f". Others are in pieces, to download by hand; {joining}" * bool(joining)
    raise MoesplitError(f"{repository.name} has {problem}; name {_choices(repository)}{pieces}")


def companions_of(repository: Repository, files: list[str]) -> list[str]:
    """What the services use besides these."""
    kinds = ["mtp", "mmproj", *["ple"] * ("no-ple-" in files[0].lower())]
    return [name for kind in kinds for name in companion_among(repository.sizes, files[0], kind)]


def _needed_files(
    repository: Repository, files: list[str], layers: range | None
) -> tuple[list[str], int]:
    """With the memory that they take. Refuses from the headers what would be refused later."""
    companions = companions_of(repository, files)
    try:
        with remote_headers(repository, files + companions) as path:
            checkpoint = open_servable(path)
            found = [ExpertLayer.find(checkpoint, i) for i in checkpoint.moe_layers]
    except NoRanges as error:
        if layers is not None and len(files) > 1:
            raise MoesplitError(
                f"cannot find which parts of {repository.name} have these --layers, since {error}. "
                f"Download it by hand, or all {show_size(repository.size(files))} without --layers"
            ) from None
        log.warning("cannot check the model before downloading it: %s", error)
        return files + companions, repository.size(files)
    experts = sum(t.data.size for layer in found for t in layer.matrices)
    table = checkpoint.tensors.get(NGRAM_TABLE)  # which stays on disk
    others = repository.size(files + companions) - experts - (table.data.size if table else 0)
    log.info(
        "its experts take %s of memory, and attention about %s",
        show_size(experts),
        show_size(others),
    )
    if layers is None:
        return files + companions, experts + others
    held = {
        checkpoint.tensors[n].path.name
        for layer in found
        if layer.index in layers
        for n in layer.names
    }
    parts = [files[0], *(file for file in files[1:] if PurePath(file).name in held)]
    if checkpoint.layers[-1] in layers:  # the prediction block goes with the last layer
        block = f"blk.{len(checkpoint.layers)}."
        held = {t.path.name for name, t in checkpoint.tensors.items() if name.startswith(block)}
        parts += [file for file in files if PurePath(file).name in held and file not in parts]
        parts += companion_among(repository.sizes, files[0], "mtp")
    return parts, repository.size(parts)


def download_quantization(
    repository: Repository, holds_experts: bool, layers: range | None
) -> Path:
    files, memory_bytes = _needed_files(repository, choose_files(repository), layers)
    advice = (
        "Make room, put the experts on other machines with --experts, serve some of them from disk "
        f"with --memory, or name {_choices(repository)}"
    )
    repository.check_room(files, DownloadRequirements(memory_bytes if holds_experts else 0), advice)
    return repository.fetch_all(files)[0]
