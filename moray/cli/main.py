"""Parses the command line, runs a subcommand until it ends or is interrupted, and reports its error."""

import argparse
import os
import signal
import sys
from typing import Any

import uvloop

from moray import MorayError, __version__
from moray.cli import (
    bench,
    bench_kernels,
    bench_serving,
    chat,
    generate,
    kernels,
    node,
    plan,
    reload,
    run_batch,
    scale,
    serve,
    status,
    verify,
)
from moray.cli.environment import load_environment
from moray.cli.parser import CommandParser
from moray.cli.signals import run_until_signal
from moray_coordinator.errors import RequestError
from moray_worker.contract.errors import StartupError

# Each has HELP, add_arguments(parser) and `async run(arguments)`.
_COMMANDS = {
    "serve": serve,
    "generate": generate,
    "chat": chat,
    "run-batch": run_batch,
    "status": status,
    "scale": scale,
    "reload": reload,
    "node": node,
    "bench": bench,
    "bench kernels": bench_kernels,
    "bench serving": bench_serving,
    "plan": plan,
    "verify": verify,
    "kernels": kernels,
}

# Moray forks only to run another program, where these libraries' fork handlers just warn or hang.
PROCESS_ENVIRONMENT = {
    "GRPC_ENABLE_FORK_SUPPORT": "0",
    "GRPC_VERBOSITY": "ERROR",
    "TOKENIZERS_PARALLELISM": "false",
}


class _Parser(argparse.ArgumentParser):
    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = list(sys.argv[1:] if args is None else args)
        if " ".join(words[:2]) in _COMMANDS:  # A command's name may be two words.
            words[:2] = [" ".join(words[:2])]
        if words and words[0].startswith("-") and words[0] not in self._option_string_actions:
            self.error("name the command before its flags")  # argparse would show the flag's value.
        return super().parse_known_args(words, namespace)


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="moray", description="An inference server for hybrid Mamba-2 and mixture-of-experts models."
    )
    parser.add_argument("--version", action="version", version=f"moray {__version__}")
    commands = parser.add_subparsers(
        dest="command", required=True, metavar="COMMAND", parser_class=CommandParser
    )
    for name, command in _COMMANDS.items():
        # An abbreviation that works today would break when a flag is added.
        subparser = commands.add_parser(name, help=command.HELP, description=command.HELP, allow_abbrev=False)
        command.add_arguments(subparser)
    return parser


def main() -> None:
    arguments = build_parser().parse_args()
    for name, value in PROCESS_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    try:
        load_environment()
        uvloop.run(run_until_signal(_COMMANDS[arguments.command].run(arguments)))
    except (StartupError, RequestError, MorayError) as error:
        sys.exit(f"moray: error: {error}")
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os._exit(128 + signal.SIGPIPE)
