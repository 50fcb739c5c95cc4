"""Connects this process to Ray: to a private one on loopback, or to a cluster that is running already.

Ray reads its environment when it is imported, so import it only inside these blocks.
"""

import asyncio
import errno
import logging
import os
import secrets
import signal
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NoReturn

import structlog

from moray_coordinator.cluster import quiet_ray
from moray_coordinator.cluster.head import split_address, wait_for_head
from moray_worker.contract.errors import StartupError, with_full_disks

log = structlog.get_logger()

_WATCH_SECONDS = 2
_ANSWER_SECONDS = 3
_MOST_SILENCES = 4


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


async def watch_ray() -> NoReturn:
    """Raises when this host's Ray node or the head has died. No rank can be started again by this process."""
    import ray

    context = ray.get_runtime_context()
    [own] = [each for each in await asyncio.to_thread(ray.nodes) if each["NodeID"] == context.get_node_id()]
    addresses = {
        "this host's Ray node": (own["NodeManagerAddress"], own["NodeManagerPort"]),
        "Ray's head": split_address(context.gcs_address, "the head's address"),
    }
    silences = dict.fromkeys(addresses, 0)
    while True:
        await asyncio.sleep(_WATCH_SECONDS)
        for name, address in addresses.items():
            try:  # Ray's own verdict takes a minute, and is to end this process without a word.
                _, writer = await asyncio.wait_for(asyncio.open_connection(*address), _ANSWER_SECONDS)
                writer.close()
                silences[name] = 0
            except ConnectionRefusedError:
                silences[name] = _MOST_SILENCES
            except OSError as error:
                silences[name] += isinstance(error, TimeoutError) or error.errno == errno.EHOSTUNREACH
            if silences[name] >= _MOST_SILENCES:
                cause = f"{name} has died, so the server must be restarted"
                log.error(cause)  # Now, since open requests are drained first.
                raise RayNodeDied(cause)


@asynccontextmanager
async def _connected(connect: Callable[[], None]) -> AsyncIterator[None]:
    loop, can_disconnect = asyncio.get_running_loop(), True
    # The kernel kills Ray's processes when the *thread* that started them ends, so this one stays.
    with ThreadPoolExecutor(1, "ray") as thread:
        try:
            await loop.run_in_executor(thread, connect)
            _take_back_process()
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
        from moray_coordinator.cluster.ray_internals import start_private

        try:
            start_private(
                folder,
                # Ray starts a process for each at once, and each becomes a rank.
                num_cpus=min(ranks, os.cpu_count() or 1),
                object_store_memory=quiet_ray.OBJECT_STORE_BYTES,
                logging_level=logging.ERROR,
            )
        except Exception as error:
            cause = f"cannot start Ray: {' '.join(str(error).split())}"
            raise StartupError(with_full_disks(cause, str(folder))) from None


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


def _take_back_process() -> None:
    from moray_coordinator.cluster.ray_internals import take_back_output

    signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM))  # Ray would treat it as a crash.
    take_back_output()


def _stop() -> None:
    import ray

    ray.shutdown()
