"""The `moesplit` command. It finds each command's `run` function by the name of its module."""

import argparse
import os
import sys
from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import version

from moesplit.config import flags
from moesplit.config.flag import Flag
from moesplit.errors import MoesplitError
from moesplit.host import process


@dataclass(frozen=True, slots=True)
class Command:
    module: str
    help: str
    arguments: dict[str, str]
    flags: tuple[Flag, ...]
    is_service: bool = False  # it runs until it is stopped, so stopping it is no failure


_MODEL = {"model": "a GGUF file, a folder, or a Hugging Face name, such as NAME or NAME:Q4_K_M"}
_HTTP = (flags.HOST, flags.PORT, flags.API_KEY, *flags.GATEWAY)
_ATTENTION = (
    *flags.ENGINE,
    *flags.SAMPLING,
    *flags.SPREAD,
    flags.RECOVERY_WAIT,
    *flags.OPERATION,
    *flags.SECURITY,
)

COMMANDS = {
    "serve": Command(
        "moesplit.cli.serve",
        "run an expert node, an attention service and a gateway on this machine",
        _MODEL,
        (*_HTTP, flags.GRPC_PORT, flags.OWN_EXPERTS, flags.THREADS, *flags.SHARE, *_ATTENTION),
        is_service=True,
    ),
    "expert": Command(
        "expert_service.main",
        "run an expert node",
        _MODEL,
        (
            flags.LISTEN,
            *flags.NODE,
            flags.THREADS,
            flags.LAYERS,
            *flags.SHARE,
            *flags.OPERATION,
            *flags.SECURITY,
        ),
        is_service=True,
    ),
    "attention": Command(
        "attention_service.main",
        "run an attention service",
        _MODEL,
        (flags.LISTEN, flags.EXPERTS, flags.THREADS, *_ATTENTION),
        is_service=True,
    ),
    "gateway": Command(
        "gateway.main",
        "run the REST gateway",
        {},
        (flags.ATTENTION, *_HTTP, *flags.CLIENT_SECURITY),
        is_service=True,
    ),
    "chat": Command("moesplit.cli.chat", "chat with a running server", {}, flags.CHAT),
    "status": Command(
        "moesplit.cli.status",
        "show a running fleet",
        {},
        (*flags.STATUS, *flags.CLIENT_SECURITY),
    ),
    "plan": Command(
        "attention_service.plan",
        "show what each machine would hold, from the model's headers alone",
        _MODEL,
        (*flags.PLAN, *flags.SPREAD, *flags.CLIENT_SECURITY),
    ),
    "convert": Command(
        "moesplit.cli.convert",
        "convert a safetensors checkpoint to GGUF",
        {"source": "a folder, or a Hugging Face name", "out": "the GGUF file to write"},
        (flags.TYPE,),
    ),
    "bench": Command(
        "moesplit.cli.bench",
        "measure a model's speed on this machine, through all of the services",
        _MODEL,
        (
            *flags.BENCH,
            flags.OWN_EXPERTS,
            flags.THREADS,
            *flags.SHARE,
            *flags.ENGINE,
            *flags.SPREAD,
            *flags.CLIENT_SECURITY,
        ),
    ),
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="moesplit", description="Serves Mixture-of-Experts models, split over gRPC."
    )
    parser.add_argument("--version", action="version", version=f"moesplit {version('moesplit')}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        # An abbreviation would break as soon as another flag started the same way.
        sub = subparsers.add_parser(
            name, help=command.help, description=command.help, allow_abbrev=False
        )
        for argument, text in command.arguments.items():
            sub.add_argument(argument, metavar=argument.upper(), help=text)
        for flag in command.flags:
            flag.add_to(sub)
    return parser


def main() -> int:
    given = vars(_parser().parse_args())
    name = given["command"]
    command = COMMANDS[name]
    try:
        process.prepare(name)
        values = {argument: given[argument] for argument in command.arguments}
        values |= {flag.key: flag.value(given[flag.key]) for flag in command.flags}
        import_module(command.module).run(**values)
    except MoesplitError as error:
        print(f"moesplit {name}: error: {process.printable(str(error))}", file=sys.stderr)
        return 1
    except MemoryError:
        print(f"moesplit {name}: error: there is not enough memory", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 0 if command.is_service else 130
    except BrokenPipeError:  # whoever read our output has left, so Python must not flush to it
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return 0
