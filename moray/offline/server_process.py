"""An `LLM`'s server, in a process of its own, so that the caller's environment and signals stay as they are.

It reads its settings from standard input, answers with its address or an error, and ends with that input.
"""

import asyncio
import json
import os
import sys
from collections.abc import Mapping
from typing import Any

import uvloop

from moray.cli.main import PROCESS_ENVIRONMENT
from moray.cli.server_flags import own_server
from moray_coordinator.settings import load_settings
from moray_worker.contract.errors import StartupError
from moray_worker.contract.logs import configure_logging


async def _serve(flags: Mapping[str, Any], key: str) -> None:
    settings = load_settings({"disable_log_stats": True, **flags})  # Those lines would break up the bar.
    configure_logging(settings.log_level)
    async with own_server(settings, key) as server:
        print(json.dumps({"address": server.grpc_address}), flush=True)
        await server.ray_watch


async def _main(request: Mapping[str, Any]) -> None:
    serving = asyncio.create_task(_serve(**request))
    loop = asyncio.get_running_loop()
    loop.add_reader(0, lambda: (loop.remove_reader(0), serving.cancel()))
    try:
        await serving
    except StartupError as error:
        print(json.dumps({"error": str(error)}), flush=True)
    except asyncio.CancelledError:
        pass
    os._exit(0)  # A normal exit would wait for a download.


if __name__ == "__main__":
    os.environ.update({**PROCESS_ENVIRONMENT, **os.environ})
    uvloop.run(_main(json.loads(sys.stdin.readline())))
