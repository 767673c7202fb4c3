"""Picks one of a repository's GGUF models by the QUANT in `NAME:QUANT`, and downloads it."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePath

from moesplit.errors import MoesplitError
from moesplit.gguf_names import models_among, part_names
from moesplit.hub import Needs, Repository, downloaded_files, gigabytes

_TAG = re.compile(r"(?<![a-z\d])(UD-)?([IT]?Q\d\w*|B?F16|FP?32|FP16|(MX|NV)FP4\w*)$", re.IGNORECASE)


def _labelled(names: Iterable[str]) -> dict[str, list[str]]:
    """Each model's files, by its quantisation where that tells it apart, and else by its name."""
    models = models_among(names)
    tags = [match[0] if (match := _TAG.search(stem)) else PurePath(stem).name for stem in models]
    folded = [tag.lower() for tag in tags]
    return {
        tag if folded.count(tag.lower()) == 1 else stem: files
        for tag, (stem, files) in zip(tags, models.items(), strict=True)
    }


def _matches(models: dict[str, list[str]], quant: str) -> list[str]:
    wanted = quant.lower()
    exact = [
        label
        for label, files in models.items()
        if wanted in (label.lower(), *(file.lower() for file in files))
    ]
    ending = re.compile(rf"(^|[-_./]){re.escape(wanted)}$")
    return exact or [label for label in models if ending.search(label.lower())]


def find_downloaded(name: str, quant: str) -> Path | None:
    """The first part, if an earlier download of just this model is whole."""
    files = downloaded_files(name)
    models = _labelled(files)
    # A loose match among the few that are here might not be the repository's best one.
    labels = [label for label in models if not quant or label.lower() == quant.lower()]
    if len(labels) != 1 or not (first := files.get(models[labels[0]][0])):
        return None
    return first if all(first.with_name(part).exists() for part in part_names(first.name)) else None


def download_quantization(repository: Repository, quant: str, holds_experts: bool) -> Path:
    models = _labelled(repository.sizes)
    sizes = {label: sum(repository.sizes.get(f, 0) for f in models[label]) for label in models}
    listing = ", ".join(
        f"{label} ({gigabytes(sizes[label])})" for label in sorted(sizes, key=sizes.__getitem__)
    )
    choices = f"one of these as {repository.name}:QUANT: {listing}"
    labels = _matches(models, quant) if quant else list(models)
    if not labels:
        raise MoesplitError(f"{repository.name} has no {quant}; name {choices}")
    if len(labels) > 1:
        raise MoesplitError(f"{repository.name} has several quantisations; name {choices}")
    files = models[labels[0]]
    size = repository.size(files)
    advice = f"Make room, put the experts on other machines with --experts, or name {choices}"
    repository.check_room(files, Needs(size if holds_experts else 0), advice)
    return repository.fetch_all(files)[0]
