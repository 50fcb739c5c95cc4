"""Puts a whole server together, and takes it apart. There is no other launch path."""

import asyncio
import functools
import gc
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import NoReturn

import structlog

from moray_coordinator.activity import RequestLog, log_throughput
from moray_coordinator.cluster.connection import existing_ray, private_ray, watch_ray
from moray_coordinator.cluster.gpu_check import checking_gpus
from moray_coordinator.cluster.progress import startup_progress
from moray_coordinator.coordinator import Coordinator
from moray_coordinator.frontends.access import Access
from moray_coordinator.frontends.grpc.cluster_service import ClusterService
from moray_coordinator.frontends.grpc.server import serve_grpc
from moray_coordinator.frontends.http.server import serve_http
from moray_coordinator.model import load_served_model
from moray_coordinator.replicas.fleet import Fleet
from moray_coordinator.replicas.pool import ReplicaPool
from moray_coordinator.settings import ServerSettings, flag_of
from moray_coordinator.tracing import Tracer
from moray_coordinator.versions import Reloader, fix_version
from moray_worker.contract.errors import StartupError
from moray_worker.describe.metadata import Checkpoint, inspect_checkpoint

log = structlog.get_logger()

_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Server:
    coordinator: Coordinator
    checkpoint: Checkpoint  # At its start.
    grpc_address: str
    http_url: str
    ray_watch: asyncio.Task[NoReturn]  # It raises once the server cannot go on.


@asynccontextmanager
async def running_server(settings: ServerSettings) -> AsyncIterator[Server]:
    """Yields once requests can be served, and drains when left. What is quick to refuse is checked first."""
    started = time.monotonic()
    access = Access.from_settings(settings)
    for note in settings.notes:
        log.info(note)
    checkpoint = await asyncio.to_thread(inspect_checkpoint, settings)
    model = await asyncio.to_thread(load_served_model, settings.model, checkpoint, settings)
    pool = ReplicaPool(settings.max_concurrent_requests, settings.failover_timeout_seconds)
    coordinator, fleet = Coordinator(model, pool), Fleet(pool, settings)
    reloader = Reloader(settings, checkpoint, coordinator, fleet)
    async with AsyncExitStack() as stack:
        watch_traffic(stack, coordinator, settings)
        coordinator.grpc_port = settings.published_grpc_port
        cluster = ClusterService(coordinator, fleet, reloader, access)
        address, url = await _listen(stack, coordinator, settings, access, cluster)
        log.info("starting", model=settings.model, replicas=fleet.wanted, ranks=settings.tensor_parallel_size)
        ray_watch = await _start_replicas(stack, settings, checkpoint, fleet)
        stack.push_async_callback(pool.drain, settings.shutdown_timeout)
        stack.callback(reloader.stop)
        await _wait_for_replicas(fleet, pool, ray_watch)
        _note_unused_kernel_choices(settings, coordinator.pool.info.device)
        gc.freeze()  # Each full collection would otherwise walk all of Ray while streams wait.
        log.info("serving", http=url, grpc=address, start_seconds=round(time.monotonic() - started, 1))
        yield Server(coordinator, checkpoint, address, url, ray_watch)


def watch_traffic(stack: AsyncExitStack, coordinator: Coordinator, settings: ServerSettings) -> None:
    metrics = coordinator.metrics
    if settings.enable_log_requests or settings.log_level == "debug":
        metrics.watchers.append(RequestLog())
    if settings.otlp_traces_endpoint:
        tracer = Tracer(settings.otlp_traces_endpoint, coordinator.model.name)
        metrics.watchers.append(tracer)
        stack.push_async_callback(asyncio.to_thread, tracer.close)
    if not settings.disable_log_stats:
        stack.callback(asyncio.create_task(log_throughput(metrics, coordinator.pool)).cancel)


async def _listen(
    stack: AsyncExitStack,
    coordinator: Coordinator,
    settings: ServerSettings,
    access: Access,
    cluster: ClusterService,
) -> tuple[str, str]:
    """The gRPC address, and the HTTP URL if there is one."""

    async def grpc_on(port: int) -> str:
        return await stack.enter_async_context(serve_grpc(coordinator, settings.host, port, access, cluster))

    if settings.grpc:
        return await grpc_on(settings.port), ""
    http = serve_http(
        coordinator, settings.host, settings.port, access, settings.root_path, settings.response_store_mib
    )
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


async def _start_replicas(
    stack: AsyncExitStack, settings: ServerSettings, checkpoint: Checkpoint, fleet: Fleet
) -> asyncio.Task[NoReturn]:
    """Returns the task that watches Ray."""
    ray = existing_ray(settings.ray_address) if settings.ray_address else private_ray(settings.ranks)
    async with checking_gpus(settings.device != "cpu" and not settings.ray_address) as gpu_verdict:
        await stack.enter_async_context(ray)
        from moray_coordinator.cluster.placement import choose_device, placed_replica  # It imports Ray.

        if (device := await choose_device(settings)) == "cuda":
            await gpu_verdict()
    version = await asyncio.to_thread(fix_version, settings, checkpoint)
    log.info("the checkpoint is fixed", checkpoint=version.identity)
    ray_watch = asyncio.create_task(watch_ray())
    stack.callback(ray_watch.cancel)
    stack.push_async_callback(fleet.stop)
    fleet.start(functools.partial(placed_replica, settings, device), version)
    return ray_watch


async def _wait_for_replicas(fleet: Fleet, pool: ReplicaPool, ray_watch: asyncio.Task[NoReturn]) -> None:
    """Until one is ready, and each of the others is ready too, waits for resources or has been lost."""
    with startup_progress() as show:
        while fleet.failure is None:
            if ray_watch.done():
                await ray_watch
            starting = [each for each in fleet.replicas if each.state == "starting" and not each.restarts]
            if starting:
                show(starting[0].detail, starting[0].fraction)
            elif pool.ready:
                return
            await asyncio.sleep(_POLL_SECONDS)
    raise fleet.failure
