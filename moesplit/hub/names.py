"""`NAME[@REVISION][:QUANT]`, which stands for a model on Hugging Face."""

import re
from dataclasses import dataclass

_FORM = re.compile(
    r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>\w[\w.+-]*(/\w[\w.+-]*)*))?"
    r"(:(?P<quant>[\w./+-]+))?",
    re.ASCII,
)


@dataclass(frozen=True, slots=True)
class HubName:
    repository: str
    revision: str = ""  # a branch, a tag or a commit
    quant: str = ""

    @classmethod
    def parse(cls, model: str) -> "HubName | None":
        match = _FORM.fullmatch(model)
        if match is None or match["repository"].lower().endswith(".gguf"):
            return None
        return cls(**match.groupdict(""))

    def __str__(self) -> str:
        """Without the quantisation."""
        return f"{self.repository}@{self.revision}" if self.revision else self.repository
