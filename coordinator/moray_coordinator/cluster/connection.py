"""Connects this process to Ray: to a private one on loopback, or to a cluster that is running already.

Ray reads its environment when it is imported, so import it only inside these blocks.
"""

import asyncio
import logging
import os
import secrets
import signal
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, NoReturn, TextIO

import structlog

from moray_coordinator.cluster import quiet_ray
from moray_coordinator.cluster.head import split_address, wait_for_head
from moray_worker.contract.errors import StartupError

log = structlog.get_logger()

_WATCH_SECONDS = 2


class RayNodeDied(StartupError):
    """Threads may be stuck in calls to Ray for good, so the process must exit without waiting for them."""


@asynccontextmanager
async def private_ray(ranks: int) -> AsyncIterator[None]:
    with quiet_ray.private_folder() as folder:
        async with _connected(lambda: _start(folder, ranks)):
            yield


@asynccontextmanager
async def existing_ray(address: str) -> AsyncIterator[None]:
    if address != "auto":
        await wait_for_head(*split_address(address, "--ray-address"))
    async with _connected(lambda: _join(address)):
        yield


async def watch_own_node() -> NoReturn:
    """Raises when this host's Ray node has died. No rank can be started again by this process."""
    import ray

    own = ray.get_runtime_context().get_node_id()
    [node] = [each for each in await asyncio.to_thread(ray.nodes) if each["NodeID"] == own]
    while True:
        await asyncio.sleep(_WATCH_SECONDS)
        try:  # Ray's own verdict is slow, and needs its head.
            _, writer = await asyncio.open_connection(node["NodeManagerAddress"], node["NodeManagerPort"])
            writer.close()
        except ConnectionRefusedError:
            cause = "this host's Ray node has died, so the server must be restarted"
            log.error(cause)  # Now, since open requests are drained first.
            raise RayNodeDied(cause) from None
        except OSError as error:
            log.debug("cannot check Ray's node", cause=str(error))


@asynccontextmanager
async def _connected(connect: Callable[[], None]) -> AsyncIterator[None]:
    loop, can_disconnect = asyncio.get_running_loop(), True
    # The kernel kills Ray's processes when the *thread* that started them ends, so this one stays.
    with ThreadPoolExecutor(1, "ray") as thread:
        try:
            await loop.run_in_executor(thread, connect)
            _take_back_output()
            yield
        except RayNodeDied:
            can_disconnect = False
            raise
        finally:
            if can_disconnect:
                await loop.run_in_executor(thread, _stop)


def _start(folder: Path, ranks: int) -> None:
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Despite its name, this makes the node loopback.
    os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"  # Under `uv run`, Ray would copy the working folder.
    with quiet_ray.starting_quietly(folder, secrets.token_hex(32)):
        import ray

        from moray_coordinator.cluster.lean_ray import without_unused_programs

        try:
            with without_unused_programs():
                ray.init(
                    address="local",
                    # Ray starts a process for each at once, and each becomes a rank.
                    num_cpus=min(ranks, os.cpu_count() or 1),
                    object_store_memory=quiet_ray.OBJECT_STORE_BYTES,
                    include_dashboard=False,
                    logging_level=logging.ERROR,
                    _temp_dir=str(folder),
                )
        except Exception as error:
            raise StartupError(f"cannot start Ray: {' '.join(str(error).split())}") from None


def _join(address: str) -> None:
    os.environ.update(quiet_ray.DRIVER_ENVIRONMENT)
    if os.environ.setdefault("RAY_AUTH_MODE", "token") != "token":
        log.warning("Ray's token authentication is off, so whoever reaches the cluster can run code on it")
    import ray

    try:
        ray.init(address=address, logging_level=logging.ERROR)
    except Exception as error:
        raise StartupError(
            f"cannot join the Ray cluster at {address}, which needs its token and one of its nodes on this "
            f"host: {' '.join(str(error).split())}"
        ) from None


def _take_back_output() -> None:
    """Ray would treat SIGTERM as a crash and print a stack, and print its warnings among the results."""
    import ray

    def report(message: dict[str, Any], ignore_prefix: bool) -> None:
        log.warning("Ray reports a problem", cause=" ".join(message["lines"]))

    signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM))
    ray._private.worker.print_to_stdstream = report
    ray._private.worker.print = _print_whole_line


def _print_whole_line(line: str, file: TextIO) -> None:
    """For a rank's lines. `print` writes the newline apart, and a line of ours could come between."""
    file.write(f"{line}\n")


def _stop() -> None:
    import ray

    ray.shutdown()
