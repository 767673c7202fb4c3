"""An open file of the model, and whether it still holds what it held when it was opened."""

import logging
import os
import threading
import weakref
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from moesplit import _kernels

log = logging.getLogger(__name__)

PIECE_BYTES = 256 << 10
_READERS = 4


class _Stamp(NamedTuple):
    """Every write changes it, and so does much that is no write."""

    size: int
    modified_ns: int
    status_changed_ns: int  # for tools that set the modification time back


class _Verdict(NamedTuple):
    stamp: _Stamp
    has_changed: bool


class ModelFile:
    """For any thread. Renaming another file over its path changes nothing here."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        self.touches = 0  # new stamps under which the remembered bytes were found unchanged
        self._verdict = _Verdict(self._stamp(), has_changed=False)
        self.size = self._verdict.stamp.size
        self._pieces: list[range] = []
        self._checksums: list[int] = []
        self._lock = threading.Lock()

    @cached_property
    def native(self) -> _kernels.File:
        return _kernels.File(self.descriptor)

    def remember(self, spans: Iterable[range]) -> None:
        """Reads these bytes now, to compare them whenever the file may have been written."""
        self._pieces = [
            span[start : start + PIECE_BYTES]
            for span in spans
            for start in range(0, len(span), PIECE_BYTES)
        ]
        self._checksums = self._read_checksums()

    def fingerprint(self) -> bytes:
        """Of the remembered bytes."""
        return f"{self.size} {self._checksums}".encode()

    def has_changed(self) -> bool:
        """It is quick, except for the first call after each touch or write."""
        try:
            if self._stamp() != self._verdict.stamp:
                with self._lock:
                    self._compare()
        except OSError:  # a lost mount fails reads too, and what is in memory stays right
            pass
        return self._verdict.has_changed

    def _compare(self) -> None:
        stamp = self._stamp()
        if stamp == self._verdict.stamp:  # another thread was quicker
            return
        is_same = stamp.size == self.size and self._read_checksums() == self._checksums
        if is_same:
            self.touches += 1
            log.info("%s has been touched, and no change is found in it", self.path)
        self._verdict = _Verdict(stamp, has_changed=not is_same)

    def _stamp(self) -> _Stamp:
        status = os.fstat(self.descriptor)
        return _Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def _read_checksums(self) -> list[int]:
        def read_share(reader: int) -> int:
            checksum = 0
            for piece in self._pieces[reader::_READERS]:
                checksum = zlib.crc32(os.pread(self.descriptor, len(piece), piece.start), checksum)
            return checksum

        if not self._pieces:
            return []
        with ThreadPoolExecutor(_READERS) as readers:
            return list(readers.map(read_share, range(_READERS)))
