"""Reads the files that people type, however their editor saved them."""

import codecs
import re
from pathlib import Path

from moesplit.errors import MoesplitError


def read_text(path: Path, errors: str = "strict", most_bytes: int = -1) -> str:
    """UTF-8, or the UTF-16 that PowerShell writes. Lines end in a line feed alone."""
    try:
        with path.open("rb") as file:
            is_wide = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            data = file.read(most_bytes)
            if file.read(1):
                raise MoesplitError(f"{path} is larger than the {most_bytes} bytes that it may be")
        text = data.decode("utf-16" if is_wide else "utf-8-sig", errors)
    except OSError as error:
        raise MoesplitError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise MoesplitError(f"{path} is not UTF-8 text") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_template(path: Path, keep_line_numbers: bool = False) -> str:
    """Without the blanks around all tags or after a line's last, which would enter every prompt.

    Blank lines further in are kept, since templates use them on purpose.
    """
    source = re.sub(r"(?<=[%#]\})[ \t]+(?=\n)", "", read_text(path))
    if source.lstrip().startswith(("{%", "{{", "{#")):
        lines = source[: -len(source.lstrip())].count("\n") * keep_line_numbers
        source = ("{#" + "\n" * lines + "#}" if lines else "") + source.lstrip()
    return source.rstrip() if source.rstrip().endswith(("%}", "}}", "#}")) else source


def secret_lines(path: Path) -> dict[int, str]:
    """By their numbers, without blank ones and comments. A message never shows a line."""
    lines = {}
    for number, whole in enumerate(read_text(path, most_bytes=1 << 20).split("\n"), 1):
        line = re.sub(r"(^|\s)#.*", "", whole).strip().replace("\t", " ")
        if hidden := next((each for each in line if not each.isprintable()), None):
            raise MoesplitError(f"{path}, line {number}: it has the invisible U+{ord(hidden):04X}")
        if line:
            lines[number] = line
    if not lines:
        raise MoesplitError(f"{path} is empty")
    return lines
