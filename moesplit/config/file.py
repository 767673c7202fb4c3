"""A configuration file: TOML, with each flag under its own name."""

import difflib
import tomllib
from collections.abc import Mapping, Set
from dataclasses import dataclass
from pathlib import Path

from moesplit.config.other_servers import advice_for
from moesplit.errors import MoesplitError
from moesplit.text.text_files import read_text

CONFIG_VARIABLE = "MOESPLIT_CONFIG"


@dataclass(frozen=True, slots=True)
class ConfigFile:
    path: Path | None
    values: Mapping[str, str]  # as they would be typed
    booleans: Set[str] = frozenset()  # the names of those that were true or false


NO_FILE = ConfigFile(None, {})


def _as_typed(value: object) -> str:
    if isinstance(value, list):
        return ",".join(map(_as_typed, value))
    return str(value).lower() if isinstance(value, bool) else str(value).strip()


def nearest(name: str, names: Set[str], prefix: str = "") -> str:
    """The end of a message about an unknown name."""
    if advice := advice_for(f"--{name}", names):
        return f"; {advice}"
    close = difflib.get_close_matches(name, sorted(names), n=1)
    return f"; did you mean {prefix}{close[0]}?" if close else ""


def read_config(path: Path, command: str, names: Set[str]) -> ConfigFile:
    try:
        table = tomllib.loads(read_text(path, most_bytes=1 << 20))
    except tomllib.TOMLDecodeError as error:
        hint = "text needs straight quotes, and single ones if it has a backslash"
        raise MoesplitError(f"{path} is not TOML: {error}; {hint}") from None
    values: dict[str, str] = {}
    booleans = set()
    for key, value in table.items():
        name = key.replace("_", "-").removeprefix("--")
        if isinstance(value, dict):
            raise MoesplitError(f"{path}: [{key:.80}] is a table; put every key at the top level")
        if name not in names:
            unknown = f"{path}: {key!r:.80} is not a flag of `moesplit {command}`"
            raise MoesplitError(unknown + nearest(name, names))
        if name in values:
            raise MoesplitError(f"{path} has {name} twice")
        values[name] = _as_typed(value)
        if isinstance(value, bool):
            booleans.add(name)
    return ConfigFile(path, values, booleans)
