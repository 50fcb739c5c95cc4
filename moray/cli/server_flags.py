"""The flags of every command that can start a server. They are made from the settings model."""

import argparse
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin

from moray._client import DEFAULT_ADDRESS
from moray_coordinator.settings import ServerSettings, flag_of, load_settings
from moray_coordinator.vllm_flags import IDLE_FLAGS
from moray_worker.contract.errors import StartupError
from moray_worker.contract.logs import configure_logging

if TYPE_CHECKING:
    from moray_coordinator.server import Server

_SHORT_FLAGS = {"tensor_parallel_size": ["-tp"], "data_parallel_size": ["-dp"], "quantization": ["-q"]}


def add_server_flags(parser: argparse.ArgumentParser, *, positional_model: bool) -> None:
    group = parser.add_argument_group(
        "server settings", "Each is also a variable: --grpc-port is MORAY_GRPC_PORT. Flags win."
    )
    group.add_argument("--config", type=Path, metavar="FILE", help="A YAML file of settings. Variables win.")
    for name, (takes_value, _) in IDLE_FLAGS.items():
        action: Any = "store" if takes_value else argparse.BooleanOptionalAction
        group.add_argument(flag_of(name), action=action, help=argparse.SUPPRESS)
    # A command's own flag, such as the --seed of one request, keeps its meaning.
    names = [
        name for name in ServerSettings.model_fields if flag_of(name) not in parser._option_string_actions
    ]
    parser.set_defaults(setting_names=[*names, *IDLE_FLAGS])
    for name, field in ServerSettings.model_fields.items():
        if field.description is None or name not in names:
            continue
        text = field.description.replace("%", "%%")
        flags = [flag_of(name), *_SHORT_FLAGS.get(name, [])]
        if name == "model" and positional_model:
            parser.add_argument("model", nargs="?", metavar="MODEL", help=text)
            group.add_argument("--model", dest="named_model", help=argparse.SUPPRESS)
        elif name == "served_model_name":
            group.add_argument(*flags, nargs="+", metavar="NAME", help=text)
        elif field.annotation is bool:
            group.add_argument(*flags, action=argparse.BooleanOptionalAction, help=text)
        else:
            if not field.is_required() and field.default is not None:
                text += f" Default: {field.default}."
            choices = _choices(field.annotation)
            metavar = "|".join(choices) if choices else name.rpartition("_")[2].upper()
            group.add_argument(*flags, metavar=metavar, help=text)


def add_server_address_flag(parser: argparse.ArgumentParser) -> None:
    text = f"A running server. Default, when no model is named: {DEFAULT_ADDRESS}."
    parser.add_argument("--server", metavar="HOST:PORT", help=text)


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for member in get_args(annotation) for choice in _choices(member)]


def _given_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    values = {name: getattr(arguments, name, None) for name in arguments.setting_names}
    values["model"] = values.get("model") or getattr(arguments, "named_model", None)
    return {name: value for name, value in values.items() if value is not None}


def settings_from(arguments: argparse.Namespace, defaults: Mapping[str, Any] | None = None) -> ServerSettings:
    """`defaults` are this command's own, for settings that the user left alone."""
    settings = load_settings(_given_flags(arguments), arguments.config)
    unset = {name: value for name, value in (defaults or {}).items() if name not in settings.model_fields_set}
    settings = settings.model_copy(update=unset)
    configure_logging(settings.log_level)
    return settings


def running_server_address(arguments: argparse.Namespace) -> str | None:
    """The server that the user means, or None if the command is to start its own."""
    if not arguments.server and (
        _given_flags(arguments).get("model") or arguments.config or os.environ.get("MORAY_MODEL")
    ):
        return None
    given = [name for name in _given_flags(arguments) if name != "api_key"]
    if unused := [*given, *(["config"] if arguments.config else [])]:
        if arguments.server:
            raise StartupError(f"{flag_of(unused[0])} is for starting a server, and cannot go with --server")
        raise StartupError(f"{flag_of(unused[0])} is for starting a server, so name a model too")
    return arguments.server or DEFAULT_ADDRESS


@asynccontextmanager
async def own_server(settings: ServerSettings) -> AsyncIterator["Server"]:
    """A server for this command alone, which never collides with the one that `moray serve` runs."""
    from moray_coordinator.server import running_server

    private: dict[str, Any] = {"host": "127.0.0.1", "port": 0, "grpc_port": 0, "grpc": False}
    private |= {"api_key": None, "ssl_certfile": None, "ssl_keyfile": None, "shutdown_timeout": 0}
    async with running_server(settings.model_copy(update=private)) as server:
        yield server
