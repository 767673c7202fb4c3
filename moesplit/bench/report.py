"""What `moesplit bench --report` writes. docs/commands.md explains the fields."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from moesplit.bench.cases import CASES
from moesplit.bench.stopwatch import Round
from moesplit.errors import MoesplitError

FORMAT_VERSION = 1  # fields may be added within a version, but none changes its meaning


@dataclass(frozen=True, slots=True)
class StepSplit:
    """The mean of so many steps."""

    steps: int
    device_s: float
    hop_s: float
    experts_s: float

    @classmethod
    def of(cls, rounds: list[Round]) -> "StepSplit | None":
        steps = sum(each.steps for each in rounds)
        if not steps:
            return None
        return cls(
            steps,
            sum(each.device_s for each in rounds) / steps,
            sum(each.hop_s for each in rounds) / steps,
            sum(each.experts_s for each in rounds) / steps,
        )


@dataclass(slots=True)
class CaseResult:
    name: str
    rounds: list[Round] = field(default_factory=list)
    skipped: str | None = None
    error: str | None = None

    @property
    def speeds(self) -> list[float]:
        return [each.tokens_per_s for each in self.rounds]

    def to_json(self) -> dict[str, Any]:
        step = StepSplit.of(self.rounds)
        return {
            "name": self.name,
            **asdict(CASES[self.name]),
            "tokens_per_s": statistics.median(self.speeds) if self.rounds else None,
            "rounds": self.speeds,
            "step": asdict(step) if step else None,
            "skipped": self.skipped,
            "error": self.error,
        }


@dataclass(slots=True)
class Report:
    """Filled in as the bench goes on, and saved each time, so that even SIGKILL loses little."""

    path: Path | None
    settings: dict[str, Any]
    hardware: dict[str, Any]
    versions: dict[str, str | None]
    started_at: datetime = field(default_factory=lambda: datetime.now(UTC))
    model: dict[str, Any] | None = None
    start_s: float | None = None
    device: dict[str, Any] | None = None
    device_experts: dict[str, Any] | None = None
    cases: list[CaseResult] = field(default_factory=list)
    complete: bool = False
    error: str | None = None
    _has_written: bool = False

    def save(self) -> None:
        if self.path is None:
            return
        fields = {
            "format_version": FORMAT_VERSION,
            "started_at": self.started_at.isoformat(timespec="seconds"),
            "complete": self.complete,
            "error": self.error,
            "hardware": self.hardware,
            "versions": self.versions,
            "settings": self.settings,
            "model": self.model,
            "start_s": self.start_s,
            "device": self.device,
            "device_experts": self.device_experts,
            "cases": [case.to_json() for case in self.cases],
        }
        try:
            if self.model is None and self.path.is_file() and not self._has_written:
                self.path.open("a").close()  # a mistyped model must not cost an earlier report
                return
            self.path.write_text(json.dumps(fields, indent=2) + "\n")
            self._has_written = True
        except OSError as error:
            raise MoesplitError(f"--report: cannot write {self.path}: {error.strerror}") from None
