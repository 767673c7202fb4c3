"""`NAME[@REVISION][:QUANT]`, which stands for a model on Hugging Face, as its URLs do."""

import re
from dataclasses import dataclass
from urllib.parse import unquote

_FORM = re.compile(
    r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>\w[\w.+-]*(/\w[\w.+-]*)*))?"
    r"(:(?P<quant>[\w./+-]+))?",
    re.ASCII,
)
_URL = re.compile(
    r"(https?://)?(www\.)?(hf\.co|huggingface\.co)/(?P<name>[^/?#]+/[^/?#]+)"
    r"(/(resolve|blob|tree)/(?P<revision>[^/?#]+)(/(?P<path>[^?#]*[^/?#]))?)?/?([?#].*)?"
)


@dataclass(frozen=True, slots=True)
class HubName:
    repository: str
    revision: str = ""  # a branch, a tag or a commit
    quant: str = ""

    @classmethod
    def parse(cls, model: str) -> "HubName | None":
        if url := _URL.fullmatch(model.strip()):
            model = url["name"].removesuffix(":latest")
            revision = unquote(url["revision"] or "main")
            model += f"@{revision}" * (revision != "main")
            model += f":{unquote(url['path'])}" if url["path"] else ""
        match = _FORM.fullmatch(model)
        if match is None or match["repository"].lower().endswith(".gguf"):
            return None
        return cls(**match.groupdict(""))

    def __str__(self) -> str:
        """Without the quantisation."""
        return f"{self.repository}@{self.revision}" if self.revision else self.repository
