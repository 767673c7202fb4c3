"""What the names of GGUF files say: which are parts of one model, and which are no model."""

import os
import re
from collections.abc import Iterable
from difflib import SequenceMatcher
from pathlib import Path, PurePath

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)
# Vision projectors, draft weights and n-gram tables lie beside models.
_COMPANION = re.compile(r"^(\.|(mtp|ple|eagle3|dflash|dspark)-)|mmproj", re.IGNORECASE)
_TAG = re.compile(
    r"(?<![a-z\d])(UD-)?([IT]?Q\d_\w+|B?F16|FP?32|FP16|(MX|NV)FP4\w*)(?![a-z\d])", re.IGNORECASE
)
_RAW_PIECE = re.compile(r"(.*\.gguf)(\.part\d+of\d+|-split-[a-z]+)", re.IGNORECASE)


def tag_of(name: str) -> str | None:
    """The quantisation that a name mentions last."""
    return next((match[0] for match in reversed(list(_TAG.finditer(name)))), None)


def how_to_join(names: Iterable[str]) -> str | None:
    """Some publishers cut a file into pieces that are no GGUF files themselves."""
    if match := next(filter(None, map(_RAW_PIECE.fullmatch, sorted(names))), None):
        return f"join such pieces first, as in `cat {match[1]}?* > {match[1]}`"
    return None


def _is_model(name: str) -> bool:
    is_matrix = "imatrix" in name.lower() and not tag_of(name)  # of importances, for quantising
    return name.lower().endswith(".gguf") and not (_COMPANION.search(name) or is_matrix)


def part_names(name: str) -> list[str]:
    """The names of all of a model's files, given any of them."""
    match = _PART.fullmatch(name)
    if match and int(match[2]):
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
        if _is_model(PurePath(name).name):
            match = _PART.fullmatch(name)
            models[match[1] if match else name[: -len(".gguf")]] = part_names(name)
    return models


def _stem(name: str) -> str:
    """What a file's name says of its model, in letters and digits."""
    whole = _PART.sub(r"\1\3", PurePath(name).name)[: -len(".gguf")]
    bare = re.sub(r"^(no-ple|ple|mtp)-|mmproj", "", whole, flags=re.IGNORECASE)
    return re.sub(r"[\W_]", "", _TAG.split(bare)[0]).lower()


def _kinship(name: str, model: str) -> int:
    """0 if its name is another model's."""
    own, other = _stem(model), _stem(name)
    if own == other:
        return 3
    if other in ("", "model"):
        return 1
    return 2 * (own in other or other in own)


def companion_among(names: Iterable[str], model: str, kind: str) -> list[str]:
    """The files of the ple-, mtp- or mmproj file whose name is most like the model's, if any.

    Among the files of several models, one with another's name is never taken.
    """
    pattern = re.compile(r"[^.].*mmproj|mmproj" if kind == "mmproj" else f"{kind}-", re.IGNORECASE)
    files = [name for name in sorted(names) if name.lower().endswith(".gguf")]
    is_alone = len({_stem(name) for name in files if _is_model(PurePath(name).name)}) < 2
    found = [
        name
        for name in files
        if pattern.match(PurePath(name).name) and (is_alone or _kinship(name, model))
    ]

    def likeness(name: str) -> tuple[int, bool, bool, float]:
        tag = (tag_of(PurePath(name).name) or "").lower()
        is_same_type = tag == (tag_of(PurePath(model).name) or "").lower()
        whole = SequenceMatcher(None, model, name).ratio()
        return _kinship(name, model), is_same_type, tag != "f32", whole

    return part_names(max(found, key=likeness)) if found else []
