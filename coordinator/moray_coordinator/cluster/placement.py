"""Starts one replica on Ray: an actor for each rank."""

import asyncio
import math
import os
import sys
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, Literal

import ray
import structlog

from moray_coordinator.cluster import janitor
from moray_coordinator.cluster.reservation import Reservation
from moray_coordinator.replicas.replica import RankPlace, Replica, check_cards
from moray_coordinator.settings import ServerSettings
from moray_worker.contract.errors import StartupError, with_full_disks
from moray_worker.contract.status import RankStatus

log = structlog.get_logger()

Device = Literal["cpu", "cuda"]

# A rank answers from a thread of its own, so this bounds Ray and a frozen process, not the load.
_ANSWER_SECONDS = 180
_POLL_SECONDS = 0.1
_LOG_FORWARDING_SECONDS = 1
# A private Ray has as many CPUs as the first ranks, and must still have room for `moray scale`.
_PRIVATE_CPU_SHARE = 0.001


async def choose_device(settings: ServerSettings) -> Device:
    if settings.ray_address:  # Its nodes come and go, so a shortage there is waited out.
        return await _device_of_cluster() if settings.device == "auto" else settings.device
    gpus = int((await asyncio.to_thread(ray.cluster_resources)).get("GPU", 0))
    if settings.device == "cpu" or (settings.device == "auto" and not gpus):
        return "cpu"
    needed = 1 if settings.share_one_gpu else settings.ranks
    if gpus < needed:
        asked = f"--tensor-parallel-size {settings.tensor_parallel_size}"
        if settings.data_parallel_size > 1:
            asked += f" with --data-parallel-size {settings.data_parallel_size}"
        remedy = "lower it" if gpus else "use --device cpu"
        raise StartupError(f"too few GPUs: {asked} needs {needed}, and this machine has {gpus}; {remedy}")
    return "cuda"


async def _device_of_cluster() -> Device:
    if not (await asyncio.to_thread(ray.cluster_resources)).get("CPU"):
        log.warning("waiting for a Ray node that offers CPUs")
    while not (resources := await asyncio.to_thread(ray.cluster_resources)).get("CPU"):
        await asyncio.sleep(1)
    return "cuda" if resources.get("GPU") else "cpu"


@asynccontextmanager
async def placed_replica(
    settings: ServerSettings, device: Device, replica: Replica, secret: str
) -> AsyncIterator[str]:
    """Starts the ranks, and yields the address of rank 0 once all are ready. Leaving kills them."""
    size = settings.tensor_parallel_size
    version = replica.version
    engine = settings.for_engine(model=version.location, revision=version.commit, device=device)
    gpus = 0.0 if device == "cpu" else 1.0
    if settings.share_one_gpu:
        gpus *= math.floor(100 / settings.ranks) / 100
        engine.gpu_memory_utilization /= settings.ranks

    def report_shortage(shortage: str) -> None:
        if shortage != replica.detail:
            log.warning("resources are short", replica=replica.number, cause=shortage)
        replica.report("waiting", shortage)

    reservation = Reservation(size, 1 if settings.ray_address else _PRIVATE_CPU_SHARE, gpus)
    try:
        await reservation.acquire(report_shortage)
        replica.report("starting", "starting")
        for index in range(size):
            environment = _rank_environment(settings, index)
            logs = {"log_level": settings.log_level, "readable_logs": sys.stderr.isatty()}
            await reservation.add_rank(
                environment, settings.ranks, engine, index, fingerprint=version.fingerprint, **logs
            )
        yield await _start(reservation.actors, replica, secret, _store_file(settings))
    except StartupError:
        await asyncio.sleep(_LOG_FORWARDING_SECONDS)  # The ranks' last lines may say more.
        raise
    finally:
        await reservation.release()


def _rank_environment(settings: ServerSettings, index: int) -> dict[str, str]:
    """Ranks inherit the rest from their node."""
    environment = {name: os.environ[name] for name in ("OMP_NUM_THREADS",) if name in os.environ}
    if settings.share_one_gpu:
        # NCCL refuses two ranks on one card unless they seem to be on different hosts.
        environment |= {"NCCL_HOSTID": f"rank{index}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    return environment


def _store_file(settings: ServerSettings) -> str | None:
    return None if settings.ray_address else f"{os.environ[janitor.MARK]}/store-{uuid.uuid4().hex}"


async def _start(actors: list[Any], replica: Replica, secret: str, store_file: str | None) -> str:
    replica.ranks = [RankPlace(*place) for place in await _call(actors, "place")]
    prepared = await _wait_until(lambda status: status.card is not None, actors, replica)
    check_cards([status.card for status in prepared])
    [rendezvous] = await _call(actors[:1], "open_rendezvous", secret, store_file)
    await _call(actors, "start", rendezvous)
    leader, *_ = await _wait_until(lambda status: status.ready, actors, replica)
    assert leader.address is not None
    return leader.address


async def _wait_until(
    has_arrived: Callable[[RankStatus], bool], actors: list[Any], replica: Replica
) -> list[RankStatus]:
    while True:
        statuses: list[RankStatus] = await _call(actors, "status")
        if error := next((status.error for status in statuses if status.error), None):
            raise StartupError(error)
        starting = [status for status in statuses if not has_arrived(status)]
        if not starting:
            return statuses
        replica.report("starting", starting[0].phase, starting[0].fraction)
        await asyncio.sleep(_POLL_SECONDS)


async def _call(actors: list[Any], method: str, *arguments: Any) -> list[Any]:
    answers = []
    for index, answer in enumerate([actor.call.remote(method, *arguments) for actor in actors]):
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                answers.append(await answer)
        except TimeoutError:
            raise StartupError(
                with_full_disks(f"rank {index} has not answered for {_ANSWER_SECONDS} s")
            ) from None
        except ray.exceptions.RayError as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise StartupError(with_full_disks(f"rank {index} died while starting: {cause}")) from None
    return answers
