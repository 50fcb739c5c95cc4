import argparse
import asyncio
import os
import sys
from contextlib import suppress

from moray.cli.server_flags import add_server_flags, settings_from

HELP = "Serve a model until interrupted."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "moray serve MODEL [flags]"
    add_server_flags(parser, positional_model=True)


async def run(arguments: argparse.Namespace) -> None:
    from moray_coordinator.cluster.connection import RayNodeDied
    from moray_coordinator.server import running_server

    try:
        async with running_server(settings_from(arguments)) as server:
            with suppress(asyncio.CancelledError):  # A signal is how a server is meant to end.
                await server.ray_watch
    except RayNodeDied as error:
        print(f"moray: error: {error}", file=sys.stderr, flush=True)
        os._exit(1)
