"""The `moesplit` command."""

import argparse
import sys
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import version

from moesplit.config.flag import add_to_parser, build
from moesplit.config.services import AttentionConfig, ExpertConfig, GatewayConfig, ServeConfig
from moesplit.config.tools import BenchConfig, ChatConfig, ConvertConfig, PlanConfig, StatusConfig
from moesplit.errors import MoesplitError
from moesplit.host import process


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
    parser.add_argument("--version", action="version", version=f"moesplit {version('moesplit')}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        # An abbreviation would break as soon as another flag started the same way.
        sub = subparsers.add_parser(
            name, help=command.help, description=command.help, allow_abbrev=False
        )
        add_to_parser(command.config_type, sub)
    return parser


def _fail(name: str, problem: str) -> int:
    with suppress(OSError):
        print(f"moesplit {name}: error: {process.printable(problem)}", file=sys.stderr)
    return 1


def main() -> int:
    given = vars(_parser().parse_args())
    name = given["command"]
    command = COMMANDS[name]
    try:
        with process.prepared(name, command.is_service):
            config: object = build(command.config_type, given)
            import_module(command.module).run(config)
            if not command.is_service:  # whose output is its result
                print(end="", flush=True)
    except MoesplitError as error:
        return _fail(name, str(error))
    except MemoryError:
        return _fail(name, "there is not enough memory")
    except KeyboardInterrupt:
        return 0 if command.is_service else 130
    except BrokenPipeError:  # whoever read our output has left
        return 1
    except OSError as error:  # such as a full disk
        return _fail(name, str(error))
    finally:
        process.drop_unwritten_output()
    return 0
