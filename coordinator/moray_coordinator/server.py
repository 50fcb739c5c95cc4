"""Puts a whole server together, and takes it apart. There is no other launch path."""

import asyncio
import functools
import gc
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import structlog

from moray_coordinator.cluster.connection import existing_ray, private_ray
from moray_coordinator.cluster.gpu_check import checking_gpus
from moray_coordinator.cluster.progress import StartupProgress
from moray_coordinator.coordinator import Coordinator
from moray_coordinator.frontends.access import Access
from moray_coordinator.frontends.grpc.server import serve_grpc
from moray_coordinator.frontends.http.server import serve_http
from moray_coordinator.model import load_served_model
from moray_coordinator.replicas.fleet import Fleet
from moray_coordinator.replicas.pool import ReplicaPool
from moray_coordinator.settings import ServerSettings, flag_of
from moray_worker.contract.errors import StartupError
from moray_worker.describe.metadata import inspect_checkpoint, open_checkpoint

log = structlog.get_logger()

_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Server:
    coordinator: Coordinator
    grpc_address: str
    http_url: str


@asynccontextmanager
async def running_server(settings: ServerSettings) -> AsyncIterator[Server]:
    """Yields once requests can be served, and drains when left. What is quick to refuse is checked first."""
    started = time.monotonic()
    access = Access.from_settings(settings)
    for note in settings.notes:
        log.info(note)
    checkpoint = await asyncio.to_thread(
        inspect_checkpoint, settings.model, settings.load_format, settings.quantization
    )
    model = await asyncio.to_thread(load_served_model, settings.model, checkpoint, settings)
    pool = ReplicaPool(settings.max_concurrent_requests, settings.failover_timeout_seconds)
    coordinator, fleet = Coordinator(model, pool), Fleet(pool, settings)
    async with AsyncExitStack() as stack:
        address, url = await _listen(stack, coordinator, settings, access, fleet)
        log.info("starting", model=settings.model, replicas=fleet.wanted, ranks=settings.tensor_parallel_size)
        await _start_replicas(stack, settings, fleet)
        stack.push_async_callback(pool.drain, settings.shutdown_timeout)
        await _wait_for_replicas(fleet, pool)
        _note_unused_kernel_choices(settings, coordinator.pool.info.device)
        gc.freeze()  # Each full collection would otherwise walk all of Ray while streams wait.
        log.info("serving", http=url, grpc=address, start_seconds=round(time.monotonic() - started, 1))
        yield Server(coordinator, address, url)


async def _listen(
    stack: AsyncExitStack, coordinator: Coordinator, settings: ServerSettings, access: Access, fleet: Fleet
) -> tuple[str, str]:
    """The gRPC address, and the HTTP URL if there is one."""

    async def grpc_on(port: int) -> str:
        return await stack.enter_async_context(serve_grpc(coordinator, settings.host, port, access, fleet))

    if settings.grpc:
        return await grpc_on(settings.port), ""
    http = serve_http(coordinator, settings.host, settings.port, access, settings.root_path)
    url = await stack.enter_async_context(http)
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


async def _start_replicas(stack: AsyncExitStack, settings: ServerSettings, fleet: Fleet) -> None:
    ray = existing_ray(settings.ray_address) if settings.ray_address else private_ray(settings.ranks)
    async with checking_gpus(settings.device != "cpu" and not settings.ray_address) as gpu_verdict:
        await stack.enter_async_context(ray)
        from moray_coordinator.cluster.placement import choose_device, placed_replica  # It imports Ray.

        if (device := await choose_device(settings)) == "cuda":
            await gpu_verdict()
    location = await asyncio.to_thread(_location_for_ranks, settings)
    stack.push_async_callback(fleet.stop)
    fleet.start(functools.partial(placed_replica, settings, location, device))


def _location_for_ranks(settings: ServerSettings) -> str:
    if settings.ray_address and not Path(settings.model).expanduser().exists():
        return settings.model  # Each node fetches it into its own cache.
    return open_checkpoint(settings.model, weights=settings.load_format != "dummy").location


async def _wait_for_replicas(fleet: Fleet, pool: ReplicaPool) -> None:
    """Until one is ready, and each of the others is ready too, waits for resources or has been lost."""
    with StartupProgress() as progress:
        while fleet.failure is None:
            starting = [each for each in fleet.replicas if each.state == "starting" and not each.restarts]
            if starting:
                progress.show(starting[0].detail, starting[0].fraction)
            elif pool.ready:
                return
            await asyncio.sleep(_POLL_SECONDS)
    raise fleet.failure
