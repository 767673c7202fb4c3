"""A folder of checksummed entries, private to the user, from which the least recently used go.

An entry is one file: 8 bytes that name the format, its version as a uint32, a CRC-32 of the entry's
name and its payload, and then the payload. Any other file is a miss.
"""

import os
import re
import shutil
import struct
import tempfile
import threading
import time
import zlib
from collections import OrderedDict
from collections.abc import Iterable, Sequence, Set
from contextlib import suppress
from pathlib import Path

from typing_extensions import Buffer

from moesplit.errors import MoesplitError

VERSION = 1
_MAGIC = b"moesplit"
_HEADER = struct.Struct("<8sII")
HEADER_BYTES = _HEADER.size
_SUFFIX = ".entry"
_UNFINISHED = re.compile(r"tmp\w+\.part")
_ABANDONED_S = 600  # after which nobody is still writing an unfinished file
_BLOCK_BYTES = 4096  # in which file systems count
_USUAL_SHARE = 0.5  # of the free space


def private_folder(path: Path) -> Path:
    try:
        path.mkdir(0o700, parents=True, exist_ok=True)
        if path.stat().st_uid != os.getuid():
            raise MoesplitError(f"{path} belongs to another user; choose another --cache-dir")
        path.chmod(0o700)
    except OSError as error:
        raise MoesplitError(f"cannot use {path}: {error.strerror}; check --cache-dir") from None
    return path


def _on_disk(payload_bytes: int) -> int:
    return -(-(HEADER_BYTES + payload_bytes) // _BLOCK_BYTES) * _BLOCK_BYTES


def _header(name: str, parts: Iterable[Buffer]) -> bytes:
    checksum = zlib.crc32(name.encode())
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return _HEADER.pack(_MAGIC, VERSION, checksum)


class DiskCache:
    """For any thread. `in` and `size_bytes` never wait for the disk."""

    def __init__(self, folder: Path, limit_bytes: int | None, share: float = _USUAL_SHARE) -> None:
        """Without a limit, it may take that share of the space that it has and that is free."""
        self.folder = private_folder(folder)
        self.size_bytes = 0
        self.lasting: Set[str] = set()  # names that are never evicted
        self._sizes: OrderedDict[str, int] = OrderedDict()  # the least recently used first
        self._lock = threading.Lock()
        self.scan()
        room = self.size_bytes + shutil.disk_usage(folder).free
        self.limit_bytes = limit_bytes or int(share * room)
        self._make_room(0)

    def __contains__(self, name: str) -> bool:
        return name in self._sizes

    def names(self) -> list[str]:
        with self._lock:
            return list(self._sizes)

    def scan(self) -> None:
        """Learns of what other processes have added and removed."""
        found = []
        abandoned_at = time.time() - _ABANDONED_S
        with suppress(OSError), os.scandir(self.folder) as files:
            for file in files:
                with suppress(OSError):
                    status = file.stat()
                    if file.name.endswith(_SUFFIX):
                        size = _on_disk(status.st_size - HEADER_BYTES)
                        found.append((status.st_mtime_ns, file.name.removesuffix(_SUFFIX), size))
                    elif _UNFINISHED.fullmatch(file.name) and status.st_mtime < abandoned_at:
                        Path(file).unlink()
        with self._lock:
            self._sizes = OrderedDict((name, size) for _, name, size in sorted(found))
            self.size_bytes = sum(self._sizes.values())

    def write(self, name: str, parts: Sequence[Buffer]) -> int:
        """Returns a descriptor of the file, which the caller must close. Raises OSError."""
        size = _on_disk(sum(memoryview(part).nbytes for part in parts))
        self._make_room(size)
        self.folder.mkdir(0o700, parents=True, exist_ok=True)  # if someone has cleared the cache
        descriptor, unfinished = tempfile.mkstemp(".part", dir=self.folder)
        try:
            with open(descriptor, "wb", closefd=False) as file:
                file.writelines([_header(name, parts), *parts])
            if size <= self.limit_bytes:
                Path(unfinished).replace(self._path(name))
                self._note(name, size)
        except BaseException:
            os.close(descriptor)
            raise
        finally:
            Path(unfinished).unlink(missing_ok=True)
        return descriptor

    def read(self, name: str, payload_bytes: int | None = None) -> memoryview | None:
        """An entry that is damaged, or has another size than this, is removed."""
        try:
            with self._path(name).open("rb") as file:
                size = os.fstat(file.fileno()).st_size - HEADER_BYTES
                header = file.read(HEADER_BYTES)
                payload = file.read() if payload_bytes in (None, size) else None
        except OSError:
            payload = None
        if payload is None or header != _header(name, [payload]):
            self.remove(name)
            return None
        return memoryview(payload)

    def open(self, name: str) -> int | None:
        """A descriptor, for an entry that has been read before. The caller must close it."""
        try:
            return os.open(self._path(name), os.O_RDONLY)
        except OSError:
            return None

    def touch(self, name: str) -> None:
        with self._lock:
            if name not in self._sizes:
                return
            self._sizes.move_to_end(name)
        now_ns = time.time_ns()  # the file system's own clock is too coarse to keep an order
        with suppress(OSError):
            os.utime(self._path(name), ns=(now_ns, now_ns))

    def remove(self, name: str) -> None:
        with self._lock:
            self.size_bytes -= self._sizes.pop(name, 0)
        with suppress(OSError):
            self._path(name).unlink()

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}{_SUFFIX}"

    def _note(self, name: str, size: int) -> None:
        with self._lock:
            self.size_bytes += size - self._sizes.pop(name, 0)
            self._sizes[name] = size
        self._make_room(0)  # for what other threads wrote meanwhile

    def _make_room(self, size: int) -> None:
        while True:
            with self._lock:
                if size > self.limit_bytes or self.size_bytes + size <= self.limit_bytes:
                    return
                oldest = next((name for name in self._sizes if name not in self.lasting), None)
            if oldest is None:
                return
            self.remove(oldest)
