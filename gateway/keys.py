"""The API keys, and the names under which their use is logged, counted and shared out."""

import logging
import re
import secrets
from collections.abc import Iterator
from pathlib import Path

from moesplit.errors import MoesplitError
from moesplit.text.text_files import secret_lines

log = logging.getLogger(__name__)

_LINE = re.compile(r"((?P<name>[\w.@-]{1,64})( *[:=] +| +))?(?P<key>\S+)")
_JOINED = re.compile(r"[^\W\d][\w.@-]{0,63}[:=,][^=]")  # a name and a key, or else one key
_SHORTEST = 12  # so that a name, a heading or a remark is not taken for a key
_QUOTES = "\"'“‘"  # noqa: RUF001


def _in_file(path: Path) -> Iterator[tuple[str, str]]:
    for number, line in secret_lines(path).items():
        match = _LINE.fullmatch(line)
        if not match or match["key"][0] in _QUOTES or (not match["name"] and _JOINED.match(line)):
            raise MoesplitError(
                f"{path}, line {number}: write KEY, or NAME KEY with a space between, and no quotes"
            )
        if len(match["key"]) < _SHORTEST:
            raise MoesplitError(
                f"{path}, line {number}: a key has at least {_SHORTEST} characters, "
                "and comes after any name"
            )
        yield match["name"] or f"line-{number}", match["key"]


class Keys:
    """Several keys may have one name, as while one replaces another."""

    def __init__(self, listed: str | None = None, path: str | None = None) -> None:
        """`listed` has commas between its keys, and is also a key as a whole."""
        self._listed = listed
        self._path = path
        self._names = self._read()

    def __bool__(self) -> bool:
        return bool(self._names)

    def reload(self) -> None:
        if self._path:
            self._names = self._read()
            log.info("read %s again", self._path)

    def name_of(self, given: bytes) -> str | None:
        names = [name for key, name in self._names.items() if secrets.compare_digest(given, key)]
        return names[0] if names else None

    def _read(self) -> dict[bytes, str]:
        keys = [*self._listed.split(","), self._listed] if self._listed else []
        names: dict[bytes, str] = {}
        for number, key in enumerate(filter(None, map(str.strip, keys)), 1):
            names.setdefault(key.encode(), f"key-{number}")
        in_file: dict[bytes, str] = {}
        for name, key in _in_file(Path(self._path)) if self._path else ():
            if in_file.setdefault(key.encode(), name) != name:
                raise MoesplitError(
                    f"{self._path}: {in_file[key.encode()]} and {name} have one key"
                )
        return names | in_file
