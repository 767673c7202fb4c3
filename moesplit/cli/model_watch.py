"""Tells a supervisor when its services can be started again on a model that has changed."""

import logging
import os
import time
from pathlib import Path

from moesplit.errors import MoesplitError
from moesplit.weights.gguf_names import parts_of

log = logging.getLogger(__name__)

_QUIET_S = 2.0  # without a write, after which a copy is taken to have ended


def _status(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except OSError:
        return None


class ModelWatch:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._first_inodes = self._inodes()
        self._first_stamps = self._read_stamps()
        self._stamps: object = None
        self._judge_at: float | None = None  # None once these stamps have been judged
        self._can_open = False

    def is_replaced(self) -> bool:
        """Whether another file has been renamed over one that the services have open."""
        return self._inodes() != self._first_inodes

    def is_untouched(self) -> bool:
        return self._read_stamps() == self._first_stamps

    def is_ready(self) -> bool:
        """Whether writing has stopped, and left a model. To be called often."""
        stamps = self._read_stamps()
        if stamps != self._stamps:
            self._stamps = stamps
            self._judge_at = time.monotonic() + _QUIET_S
            self._can_open = False
        elif self._judge_at is not None and time.monotonic() >= self._judge_at:
            self._judge_at = None
            self._can_open = self._try_opening()
        return self._can_open

    def _statuses(self) -> list[os.stat_result | None]:
        return [_status(part) for part in parts_of(self.path)]

    def _read_stamps(self) -> list[tuple[int, int] | None]:
        return [(each.st_size, each.st_ctime_ns) if each else None for each in self._statuses()]

    def _inodes(self) -> list[int | None]:
        return [each.st_ino if each else None for each in self._statuses()]

    def _try_opening(self) -> bool:
        from moesplit.weights.checkpoint import Checkpoint  # it takes a while to import

        try:
            Checkpoint.open_supported(self.path)
        except MoesplitError as error:
            log.warning("waiting for the changed model to be whole: %s", error)
            return False
        return True
