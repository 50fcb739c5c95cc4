"""Learns whether this machine can run its GPUs, before a model's weights are downloaded for them."""

import asyncio
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from moray_worker.contract.errors import StartupError

# The check needs torch, which the coordinator never imports.
_COMMAND = (sys.executable, "-P", "-m", "moray_kernels.cuda.host")
_DRIVER_FILES = (Path("/dev/nvidiactl"), Path("/dev/dxg"))  # The second is WSL's.


@asynccontextmanager
async def checking_gpus(wanted: bool) -> AsyncIterator[Callable[[], Awaitable[None]]]:
    """The check runs meanwhile. What is yielded waits for it, and raises what it found."""
    child = None
    if wanted and any(file.exists() for file in _DRIVER_FILES):
        pipes = asyncio.subprocess
        child = await asyncio.create_subprocess_exec(*_COMMAND, stdout=pipes.PIPE, stderr=pipes.DEVNULL)

    async def verdict() -> None:
        """A check that crashes says nothing here: each rank repeats it, and reports why."""
        if child and (obstacle := (await child.communicate())[0]) and child.returncode == 1:
            raise StartupError(obstacle.decode().strip().rpartition("\n")[2])

    try:
        yield verdict
    finally:
        if child:
            with suppress(ProcessLookupError):
                child.kill()
            await child.wait()
