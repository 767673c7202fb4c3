"""A flag, which can also be given as a MOESPLIT_* variable."""

import argparse
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from moesplit.errors import MoesplitError


@dataclass(frozen=True, slots=True)
class Flag:
    name: str
    metavar: str  # empty for a switch
    parse: Callable[[str], Any]
    help: str
    default: str | None = None
    required: bool = False

    @property
    def key(self) -> str:
        return self.name.replace("-", "_")

    @property
    def variable(self) -> str:
        return f"MOESPLIT_{self.key.upper()}"

    def add_to(self, parser: argparse.ArgumentParser) -> None:
        note = "; required" if self.required else f"; default {self.default}" * bool(self.default)
        kind: dict[str, Any] = (
            {"metavar": self.metavar} if self.metavar else {"action": "store_const", "const": "1"}
        )
        parser.add_argument(f"--{self.name}", help=f"{self.help}{note} [{self.variable}]", **kind)

    def value(self, given: str | None) -> Any:
        """From the command line, else the environment, else the default."""
        source, text = f"--{self.name}", given
        if text is None:
            source, text = self.variable, os.environ.get(self.variable)
            # Kubernetes sets MOESPLIT_PORT=tcp://… wherever a Service is called moesplit.
            if not text or text.startswith("tcp://"):
                text = self.default
        if text is None and self.required:
            raise MoesplitError(f"--{self.name} {self.metavar} is required")
        try:
            return None if text is None else self.parse(text)
        except MoesplitError as error:
            raise MoesplitError(f"{source}: {error}") from None


def to_environment(values: Mapping[str, object]) -> dict[str, str]:
    """The variables that pass parsed values on to another moesplit process."""

    def text(value: object) -> str:
        if isinstance(value, range):
            return f"{value[0]}-{value[-1]}"
        return ",".join(map(str, value)) if isinstance(value, list) else str(value)

    return {f"MOESPLIT_{k.upper()}": text(v) for k, v in values.items() if v is not None}
