"""Declares a configuration's fields as flags, each of which is also a MOESPLIT_* variable.

A configuration is a frozen dataclass. Each field is a `flag`, an `argument`, or another such
dataclass, which groups flags that several commands take.
"""

import argparse
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import MISSING, dataclass, field, fields, replace
from typing import Any, TypeVar

from moesplit.config.file import CONFIG_VARIABLE, NO_FILE, ConfigFile
from moesplit.errors import MoesplitError

Config = TypeVar("Config")


@dataclass(frozen=True, slots=True)
class Flag:
    metavar: str  # empty for a switch
    parse: Callable[[str], Any]
    help: str
    default: str | None = None
    required: bool = False
    own_variable: str = ""  # where the usual one has another meaning
    key: str = ""  # the name of its field, which ends in _ if Python has that word

    @property
    def option(self) -> str:
        return f"--{self.key.rstrip('_').replace('_', '-')}"

    @property
    def variable(self) -> str:
        return f"MOESPLIT_{self.own_variable or self.key.rstrip('_').upper()}"

    def add_to(self, parser: argparse.ArgumentParser) -> None:
        text = self.help
        if self.required:
            text += "; required"
        elif self.default:
            text += f"; default {self.default}"
        text += f" [{self.variable}]"
        if self.metavar:
            parser.add_argument(self.option, help=text, metavar=self.metavar, dest=self.key)
        else:
            parser.add_argument(self.option, help=text, action="store_const", const="1")

    def value(self, given: str | None, file: ConfigFile) -> Any:
        """From the command line, else the environment, else the file, else the default."""
        source = self.option
        text = given
        if text is None:
            source = self.variable
            text = os.environ.get(self.variable)
            # Kubernetes sets MOESPLIT_PORT=tcp://… wherever a Service is called moesplit.
            if not text or text.startswith("tcp://"):
                name = self.option.removeprefix("--")
                source = f"{file.path}: {name}"
                text = file.values.get(name, self.default)
                if self.metavar and name in file.booleans:
                    raise MoesplitError(
                        f"{source}: is no switch; give {self.metavar}, or leave it out"
                    )
        if text is None and self.required:
            raise MoesplitError(f"{self.option} {self.metavar} is required")
        try:
            return None if text is None else self.parse(text)
        except MoesplitError as error:
            raise MoesplitError(f"{source}: {error}") from None


def flag(
    metavar: str,
    parse: Callable[[str], Any],
    help: str,
    default: str | None = None,
    required: bool = False,
    variable: str = "",
) -> Any:
    """A field that is set by the flag of its name. `default` is as a user would type it."""
    value = None if default is None else parse(default)
    declared = Flag(metavar, parse, help, default, required, variable)
    return field(default=MISSING if required else value, metadata={"flag": declared})


def argument(help: str, is_optional: bool = False) -> Any:
    """A field that is set by a positional argument."""
    metadata = {"argument": help}
    return field(default=None if is_optional else MISSING, metadata=metadata)


def flags_of(config_type: Any) -> Iterator[Flag]:
    for member in fields(config_type):
        if "flag" in member.metadata:
            yield replace(member.metadata["flag"], key=member.name)
        elif "argument" not in member.metadata:
            yield from flags_of(member.type)


def add_to_parser(config_type: Any, parser: argparse.ArgumentParser) -> None:
    for member in fields(config_type):
        if "argument" in member.metadata:
            text = member.metadata["argument"]
            parser.add_argument(member.name, metavar=member.name.upper(), help=text, nargs="?")
    text = f"TOML, with flags by their names; flags and variables beat it [{CONFIG_VARIABLE}]"
    parser.add_argument("--config", metavar="FILE", help=text)
    for each in flags_of(config_type):
        each.add_to(parser)


def names_of(config_type: Any) -> set[str]:
    """As a configuration file has them."""
    arguments = {member.name for member in fields(config_type) if "argument" in member.metadata}
    return arguments | {each.option.removeprefix("--") for each in flags_of(config_type)}


def build(
    config_type: type[Config], given: Mapping[str, str | None], file: ConfigFile = NO_FILE
) -> Config:
    """`given` is what the parser found on the command line."""
    flags = {each.key: each for each in flags_of(config_type)}
    values: dict[str, Any] = {}
    member: Any
    for member in fields(config_type):  # type: ignore[arg-type]
        if "flag" in member.metadata:
            values[member.name] = flags[member.name].value(given[member.name], file)
        elif "argument" in member.metadata:
            text = given.get(member.name)
            values[member.name] = file.values.get(member.name) if text is None else text
            if values[member.name] is None and member.default is MISSING:
                raise MoesplitError(f"{member.name.upper()} is required")
        else:
            values[member.name] = build(member.type, given, file)
    return config_type(**values)


def flag_values(config: Any) -> dict[str, Any]:
    """By the flags' keys, with those of groups among the others."""
    values = {}
    for member in fields(config):
        value = getattr(config, member.name)
        if "flag" in member.metadata:
            values[member.name] = value
        elif "argument" not in member.metadata:
            values |= flag_values(value)
    return values


def environment_for(config: Any) -> dict[str, str]:
    """This process's variables, changed so that a child builds just this configuration."""
    environment = dict(os.environ)
    environment.pop(CONFIG_VARIABLE, None)
    values = flag_values(config)
    for each in flags_of(config):
        value = values[each.key]
        if value is None:
            environment.pop(each.variable, None)
        else:
            environment[each.variable] = _as_typed(value)
    return environment


def _as_typed(value: object) -> str:
    if isinstance(value, range):
        return f"{value[0]}-{value[-1]}"
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return str(value)
