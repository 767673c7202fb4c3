"""The `moesplit` command."""

import argparse
import logging
import os
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import import_module
from itertools import takewhile
from pathlib import Path
from typing import Any

from moesplit.config.file import CONFIG_VARIABLE, NO_FILE, ConfigFile, nearest, read_config
from moesplit.config.flag import add_to_parser, build, flags_of, names_of
from moesplit.config.other_servers import advice_for
from moesplit.config.services import AttentionConfig, ExpertConfig, GatewayConfig, ServeConfig
from moesplit.config.tools import BenchConfig, ChatConfig, ConvertConfig, PlanConfig, StatusConfig
from moesplit.errors import MoesplitError
from moesplit.host import process
from moesplit.host.logs import configure_logs
from moesplit.release import RELEASE

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Command:
    module: str  # with `run(config)`. It is imported only when needed, which can take seconds
    config_type: type
    help: str
    is_service: bool = False  # it runs until it is stopped, so stopping it is no failure


COMMANDS = {
    "serve": Command(
        "moesplit.cli.serve",
        ServeConfig,
        "run an expert node, an attention service and a gateway on this machine",
        is_service=True,
    ),
    "expert": Command("expert_service.main", ExpertConfig, "run an expert node", is_service=True),
    "attention": Command(
        "attention_service.main", AttentionConfig, "run an attention service", is_service=True
    ),
    "gateway": Command("gateway.main", GatewayConfig, "run the REST gateway", is_service=True),
    "chat": Command("moesplit.cli.chat", ChatConfig, "chat with a running server"),
    "status": Command("moesplit.cli.status", StatusConfig, "show a running fleet"),
    "plan": Command(
        "attention_service.plan.command",
        PlanConfig,
        "show what each machine would hold, from the model's headers alone",
    ),
    "convert": Command(
        "moesplit.cli.convert", ConvertConfig, "convert a safetensors checkpoint to GGUF"
    ),
    "bench": Command(
        "moesplit.cli.bench",
        BenchConfig,
        "measure a model's speed on this machine, through all of the services",
    ),
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="moesplit", description="Serves Mixture-of-Experts models, split over gRPC."
    )
    parser.add_argument("--version", action="version", version=f"moesplit {RELEASE}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        # An abbreviation would break as soon as another flag started the same way.
        sub = subparsers.add_parser(
            name, help=command.help, description=command.help, allow_abbrev=False
        )
        add_to_parser(command.config_type, sub)
    return parser


def _parse(arguments: list[str]) -> dict[str, Any]:
    """Other servers' flags are looked for first, since argparse would take -hf for -h."""
    parser = _parser()
    command = COMMANDS.get(next(iter(arguments), ""))
    names = names_of(command.config_type) if command else set()
    options = {each.option for each in flags_of(command.config_type)} if command else set()
    for argument in takewhile(lambda each: each != "--", arguments):
        option = argument.partition("=")[0]
        if option not in options and (advice := advice_for(option, names)):
            parser.exit(2, f"moesplit: error: {option} is another server's flag; {advice}\n")
    given, unknown = parser.parse_known_args(arguments)
    if unknown:
        name = unknown[0].partition("=")[0].lstrip("-")
        hint = nearest(name, names, "--") if unknown[0].startswith("-") else ""
        parser.error(f"unrecognized arguments: {process.printable(' '.join(unknown))}{hint}")
    return vars(given)


def _config_file(name: str, given: str | None) -> ConfigFile:
    """A tool passes over the keys of other commands, so that it can take a service's file."""
    path = given or os.environ.get(CONFIG_VARIABLE)
    if not path:
        return NO_FILE
    command = COMMANDS[name]
    readers = [command] if command.is_service else COMMANDS.values()
    names = {name for reader in readers for name in names_of(reader.config_type)}
    file = read_config(Path(path), name, names)
    if name == "chat":  # to which a service's MODEL means nothing
        return replace(file, values={k: v for k, v in file.values.items() if k != "model"})
    return file


def _fail(name: str, problem: str, as_json: bool) -> int:
    if as_json:
        log.error("%s", problem)
        return 1
    with suppress(OSError):
        print(f"moesplit {name}: error: {process.printable(problem)}", file=sys.stderr)
    return 1


def main() -> int:
    given = _parse(sys.argv[1:])
    name = given["command"]
    command = COMMANDS[name]
    as_json = False
    try:
        with process.prepared(name, command.is_service):
            config: Any = build(command.config_type, given, _config_file(name, given["config"]))
            if command.is_service:
                configure_logs(name, config.log.log_level, config.log.log_format)
                as_json = config.log.log_format == "json"
            import_module(command.module).run(config)
            if not command.is_service:  # whose output is its result
                print(end="", flush=True)
    except MoesplitError as error:
        return _fail(name, str(error), as_json)
    except MemoryError:
        return _fail(name, "there is not enough memory", as_json)
    except KeyboardInterrupt:
        return 0 if command.is_service else 130
    except BrokenPipeError:  # whoever read our output has left
        return 1
    except OSError as error:  # such as a full disk
        return _fail(name, str(error), as_json)
    finally:
        process.drop_unwritten_output()
    return 0
