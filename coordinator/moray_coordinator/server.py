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
from moray_coordinator.settings import ServerSettings, flag_of
from moray_worker.checkpoint.metadata import Checkpoint, open_checkpoint
from moray_worker.errors import StartupError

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
    for note in settings.notes:
        log.info(note)
    checkpoint = await asyncio.to_thread(open_checkpoint, settings.model, weights=False)
    model = await asyncio.to_thread(load_served_model, settings.model, checkpoint, settings)
    coordinator = Coordinator(model, ReplicaPool(settings.max_concurrent_requests))
    async with AsyncExitStack() as stack:
        address, url = await _listen(stack, coordinator, settings)
        log.info("starting", model=settings.model, ranks=settings.tensor_parallel_size)
        await stack.enter_async_context(private_ray(settings.tensor_parallel_size))
        await stack.enter_async_context(_replica(settings, checkpoint, coordinator.pool))
        _note_unused_kernel_choices(settings, coordinator.pool.info.device)
        gc.freeze()  # Each full collection would otherwise walk all of Ray while streams wait.
        log.info("serving", http=url, grpc=address, start_seconds=round(time.monotonic() - started, 1))
        yield Server(coordinator, address, url)


async def _listen(
    stack: AsyncExitStack, coordinator: Coordinator, settings: ServerSettings
) -> tuple[str, str]:
    """The gRPC address, and the HTTP URL if there is one."""

    async def grpc_on(port: int) -> str:
        return await stack.enter_async_context(serve_grpc(coordinator, settings.host, port))

    if settings.grpc:
        return await grpc_on(settings.port), ""
    url = await stack.enter_async_context(serve_http(coordinator, settings.host, settings.port))
    try:
        return await grpc_on(settings.grpc_port), url
    except StartupError:
        if "grpc_port" in settings.model_fields_set:
            raise
    # Those who run several vLLM servers on a machine set only --port.
    log.warning("the default gRPC port is taken, so a free one is used", port=settings.grpc_port)
    return await grpc_on(0), url


def _note_unused_kernel_choices(settings: ServerSettings, device: str) -> None:
    for name in ("mamba_backend", "mamba_ssu_algorithm", "portable_kernels"):
        if device == "cpu" and name in settings.model_fields_set:
            log.info(f"{flag_of(name)} is unused: it chooses a GPU kernel, and the model runs on CPU")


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
