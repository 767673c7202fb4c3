"""What the names of GGUF files say: which are parts of one model, and which are no model."""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePath

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)
# Vision projectors, draft weights and importance matrices lie beside models.
_COMPANION = re.compile(r"^(\.|mtp-|imatrix)|mmproj|imatrix\.gguf$", re.IGNORECASE)


def part_names(name: str) -> list[str]:
    """The names of all of a model's files, given any of them."""
    if (match := _PART.fullmatch(name)) and int(match[2]):
        stem, count, suffix = match.groups()
        return [f"{stem}-{part:05}-of-{count}{suffix}" for part in range(1, int(count) + 1)]
    return [name]


def parts_of(path: Path) -> list[Path]:
    """A link to one part leads to the others, unless they too are linked beside it."""
    beside, behind = (
        [place.with_name(name) for name in part_names(place.name)]
        for place in (path, Path(os.path.realpath(path)))
    )
    linked = sum(map(os.path.lexists, beside[:2] + beside[2:][-1:]))
    return behind if len(behind) > 1 and linked < 2 else beside


def models_among(names: Iterable[str]) -> dict[str, list[str]]:
    """Each model's name, without its ending, and all of the files that it needs."""
    models = {}
    for name in sorted(names):
        if name.lower().endswith(".gguf") and not _COMPANION.search(PurePath(name).name):
            match = _PART.fullmatch(name)
            models[match[1] if match else name[: -len(".gguf")]] = part_names(name)
    return models
