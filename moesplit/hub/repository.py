"""A repository on Hugging Face: which files it has, and fetching just some of them."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from moesplit.errors import MoesplitError
from moesplit.host import system
from moesplit.hub.calls import ATTEMPTS, call_hub
from moesplit.hub.downloads import downloaded_files, remember_commit
from moesplit.hub.names import HubName
from moesplit.sizes import show_size

log = logging.getLogger(__name__)


class NoRanges(MoesplitError):
    """The server gives only whole files."""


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
    name: HubName
    commit: str  # so that another during a download does not scatter its files
    sizes: dict[str, int]  # by path

    @classmethod
    def open(cls, name: HubName, attempts: int = ATTEMPTS) -> "Repository":
        def look_up() -> "Repository":
            info = huggingface_hub.model_info(name.repository, revision=name.revision or None)
            entries = huggingface_hub.list_repo_tree(
                name.repository, recursive=True, revision=info.sha
            )
            files = [each for each in entries if isinstance(each, huggingface_hub.RepoFile)]
            return cls(name, info.sha or "main", {file.path: file.size for file in files})

        repository = call_hub(str(name), look_up, attempts)
        log.info("%s is at commit %s", name, repository.commit)
        return repository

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
        def download() -> str:
            return huggingface_hub.hf_hub_download(self.name.repository, file, revision=self.commit)

        remember_commit(self.name, self.commit)
        return Path(call_hub(f"{file} of {self.name}", download))

    def fetch_range(self, file: str, first: int, end: int) -> bytes:
        headers = build_hf_headers() | {"Range": f"bytes={first}-{end - 1}"}
        url = huggingface_hub.hf_hub_url(self.name.repository, file, revision=self.commit)

        def download() -> bytes:
            session = huggingface_hub.get_session()
            with session.stream("GET", url, headers=headers, follow_redirects=True) as response:
                huggingface_hub.hf_raise_for_status(response)
                if response.status_code != 206:
                    raise NoRanges("the server does not give parts of a file")
                data = bytes(response.read())
            if len(data) != end - first:
                raise ConnectionError(f"{len(data)} bytes came, of {end - first}")
            return data

        return call_hub(f"{file} of {self.name}", download)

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
