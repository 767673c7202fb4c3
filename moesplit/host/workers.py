"""A script in a process of its own, for work that could hang or crash its caller."""

import subprocess
import sys
from multiprocessing import Pipe
from pathlib import Path

from moesplit.errors import Overloaded


class Worker:
    """The other end of `channel` is the script's standard input. It must end when that closes."""

    def __init__(self, script: Path) -> None:
        self.channel, theirs = Pipe()
        command = [sys.executable, "-P", str(script)]
        quiet = subprocess.DEVNULL
        try:
            with theirs:  # in a group of its own, so that Ctrl-C does not reach it
                self._process = subprocess.Popen(
                    command, stdin=theirs.fileno(), stdout=quiet, stderr=quiet, process_group=0
                )
        except OSError as error:
            raise Overloaded(f"cannot start a process: {error.strerror}") from None

    def has_ended(self) -> bool:
        return self._process.poll() is not None
