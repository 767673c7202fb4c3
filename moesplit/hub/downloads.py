"""What earlier downloads have left in Hugging Face's cache."""

import re
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

from moesplit.hub.names import HubName

_COMMIT = re.compile("[0-9a-f]{40}")
_PINNED = ".moesplit-pinned-v1"  # has an empty file for each commit that was only asked for by name


def _folder(name: HubName) -> Path:
    return Path(constants.HF_HUB_CACHE, f"models--{name.repository.replace('/', '--')}")


def remember_commit(name: HubName, commit: str) -> None:
    """So that a revision is found without the hub, and is never taken for the default one."""
    folder = _folder(name)
    mark = folder / _PINNED / commit
    with suppress(OSError):  # the cache may be read-only
        if name.revision in ("", "main"):
            mark.unlink(missing_ok=True)
        elif not (folder / "snapshots" / commit).exists():
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()
        if name.revision not in ("", commit):  # where the hub's own client notes it
            reference = folder / "refs" / name.revision
            reference.parent.mkdir(parents=True, exist_ok=True)
            reference.write_text(commit)


def known_commit(name: HubName) -> str | None:
    """What its revision stood for when it was last looked up."""
    commit = name.revision
    with suppress(OSError):
        commit = (_folder(name) / "refs" / name.revision).read_text().strip()
    return commit if _COMMIT.fullmatch(commit) else None


def downloaded_files(name: HubName) -> dict[str, Path]:
    """Those of its revision. Without one, the newest of each file."""
    snapshots = _folder(name) / "snapshots"
    files: dict[str, Path] = {}
    with suppress(OSError):
        for snapshot in sorted(snapshots.iterdir(), key=lambda folder: folder.stat().st_mtime_ns):
            if _is_of(name, snapshot.name):
                found = [file for file in snapshot.rglob("*") if file.is_file()]
                files |= {str(file.relative_to(snapshot)): file for file in found}
    return files


def _is_of(name: HubName, commit: str) -> bool:
    if name.revision:
        return commit == known_commit(name)
    return not (_folder(name) / _PINNED / commit).exists()
