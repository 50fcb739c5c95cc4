"""Puts a whole server together, and takes it apart. There is no other launch path."""

import asyncio
import gc
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass

import structlog

from moray_coordinator.cluster.private_ray import private_ray
from moray_coordinator.coordinator import Coordinator
from moray_coordinator.frontends.grpc_server import serve_grpc
from moray_coordinator.frontends.http_server import serve_http
from moray_coordinator.model import load_served_model
from moray_coordinator.replicas.link import ReplicaLink
from moray_coordinator.replicas.pool import ReplicaPool
from moray_coordinator.replicas.watchdog import Watchdog
from moray_coordinator.settings import ServerSettings
from moray_worker.checkpoint.metadata import Checkpoint, open_checkpoint

log = structlog.get_logger()


@dataclass(frozen=True)
class Server:
    coordinator: Coordinator
    grpc_address: str
    http_url: str


@asynccontextmanager
async def running_server(settings: ServerSettings) -> AsyncIterator[Server]:
    """Yields once requests can be served. What is quick to refuse is checked before what is slow."""
    started = time.monotonic()
    checkpoint = await asyncio.to_thread(open_checkpoint, settings.model, weights=False)
    model = await asyncio.to_thread(load_served_model, settings.model, checkpoint)
    coordinator = Coordinator(model, ReplicaPool(settings.max_concurrent_requests))
    async with AsyncExitStack() as stack:
        address = await stack.enter_async_context(serve_grpc(coordinator, settings.host, settings.grpc_port))
        url = await stack.enter_async_context(serve_http(coordinator, settings.host, settings.port))
        log.info("starting", model=settings.model, ranks=settings.tensor_parallel_size)
        await stack.enter_async_context(private_ray(settings.tensor_parallel_size))
        await stack.enter_async_context(_replica(settings, checkpoint, coordinator.pool))
        gc.freeze()  # Each full collection would otherwise walk all of Ray while streams wait.
        log.info("serving", http=url, grpc=address, start_seconds=round(time.monotonic() - started, 1))
        yield Server(coordinator, address, url)


@asynccontextmanager
async def _replica(
    settings: ServerSettings, checkpoint: Checkpoint, pool: ReplicaPool
) -> AsyncIterator[None]:
    from moray_coordinator.cluster.placement import choose_device, placed_replica  # It imports Ray.

    device = choose_device(settings)
    if settings.load_format != "dummy":
        checkpoint = await asyncio.to_thread(open_checkpoint, settings.model)

    async def live() -> None:
        # A lost replica is taken down whole, which frees the memory of the ranks that survived.
        async with placed_replica(settings, checkpoint.folder, device) as address:
            watchdog = Watchdog(settings.rank_timeout_seconds, settings.step_timeout_seconds)
            await pool.serve_on(await ReplicaLink.connect(address, watchdog))

    life = asyncio.create_task(live())
    ready = asyncio.create_task(pool.wait_until(ready=True))
    try:
        await asyncio.wait([life, ready], return_when=asyncio.FIRST_COMPLETED)
        if life.done():
            life.result()
        yield
    finally:
        ready.cancel()
        life.cancel()
        with suppress(asyncio.CancelledError):
            await life
