"""A repository on Hugging Face: which files it has, and fetching just some of them."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from moesplit.errors import MoesplitError, Unavailable
from moesplit.host import system
from moesplit.sizes import show_size

log = logging.getLogger(__name__)


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        cause = "it is gated; accept its terms on Hugging Face, and run `hf auth login`"
        raise MoesplitError(f"cannot download {name}: {cause}") from None
    except errors.RepositoryNotFoundError:
        cause = "there is no such file, folder or public repository"
        raise MoesplitError(f"cannot download {name}: {cause}") from None
    except Exception as error:  # the hub's client raises those of several HTTP libraries
        raise Unavailable(f"cannot download {name}: {' '.join(str(error).split())[:300]}") from None


def downloaded_files(name: str) -> dict[str, Path]:
    """What earlier downloads left in Hugging Face's cache, the newest of each file."""
    snapshots = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots")
    files: dict[str, Path] = {}
    with suppress(OSError):
        for snapshot in sorted(snapshots.iterdir(), key=lambda folder: folder.stat().st_mtime_ns):
            files |= {str(f.relative_to(snapshot)): f for f in snapshot.rglob("*") if f.is_file()}
    return files


def _existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.absolute().parents) if folder.exists())


@dataclass(frozen=True, slots=True)
class DownloadRequirements:
    """What a download will take besides its own files."""

    memory_bytes: int = 0
    output: Path | None = None  # the folder of a converted copy
    output_bytes: int = 0


@dataclass(frozen=True, slots=True)
class Repository:
    name: str
    revision: str | None  # so that a commit during a download does not scatter its files
    sizes: dict[str, int]  # by path

    @classmethod
    def open(cls, name: str) -> "Repository":
        with _explained(name):
            revision = huggingface_hub.model_info(name).sha
            entries = list(huggingface_hub.list_repo_tree(name, recursive=True, revision=revision))
        return cls(
            name,
            revision,
            {e.path: e.size for e in entries if isinstance(e, huggingface_hub.RepoFile)},
        )

    def size(self, files: Sequence[str]) -> int:
        if missing := [file for file in files if file not in self.sizes]:
            raise MoesplitError(f"{self.name} lacks {missing[0]}, so its model is not whole")
        return sum(self.sizes[file] for file in files)

    def check_room(self, files: Sequence[str], needs: DownloadRequirements, advice: str) -> None:
        """Says what the files will take, and stops if this machine does not have it."""
        cache = _existing(Path(constants.HF_HUB_CACHE))
        have = downloaded_files(self.name)
        disks = {cache: self.size([file for file in files if file not in have])}
        if needs.output:
            folder = _existing(needs.output)
            folder = cache if folder.stat().st_dev == cache.stat().st_dev else folder
            disks[folder] = disks.get(folder, 0) + needs.output_bytes
        demands = [(f"disk in {f}", size, shutil.disk_usage(f).free) for f, size in disks.items()]
        if needs.memory_bytes:
            demands.append(("memory", needs.memory_bytes, system.memory_limit()))
        summary = f"{self.name} needs " + " and ".join(
            f"{show_size(size)} of {what} ({show_size(room)} available)"
            for what, size, room in demands
        )
        if any(size > room for _, size, room in demands):
            raise MoesplitError(f"{summary}, so nothing is downloaded. {advice}")
        log.info("%s", summary)

    def fetch(self, file: str) -> Path:
        with _explained(f"{file} of {self.name}"):
            return Path(huggingface_hub.hf_hub_download(self.name, file, revision=self.revision))

    def fetch_range(self, file: str, first: int, end: int) -> bytes:
        headers = build_hf_headers() | {"Range": f"bytes={first}-{end - 1}"}
        url = huggingface_hub.hf_hub_url(self.name, file, revision=self.revision)
        with (
            _explained(f"{file} of {self.name}"),
            huggingface_hub.get_session().stream(
                "GET", url, headers=headers, follow_redirects=True
            ) as response,
        ):
            huggingface_hub.hf_raise_for_status(response)
            if response.status_code != 206 or len(data := response.read()) != end - first:
                raise ValueError("the server does not give parts of a file")
            return bytes(data)

    def fetch_all(self, files: Sequence[str]) -> list[Path]:
        """The client draws a bar for each file on a terminal. A log gets a line for each."""
        paths = []
        for index, file in enumerate(files, 1):
            log.info(
                "downloading %s (%d of %d, %s)",
                file,
                index,
                len(files),
                show_size(self.sizes[file]),
            )
            paths.append(self.fetch(file))
        return paths
