"""One replica on Ray: a placement group, and an actor for each rank."""

import asyncio
import math
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, Literal

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from moray_coordinator.cluster.progress import StartupProgress
from moray_coordinator.cluster.rank_actor import RankActor
from moray_coordinator.settings import ServerSettings
from moray_worker.entry import RankStatus
from moray_worker.errors import StartupError

Device = Literal["cpu", "cuda"]

# A rank answers from a thread of its own, so this bounds Ray and a frozen process, not the load.
_ANSWER_SECONDS = 180
_POLL_SECONDS = 0.1
_LOG_FORWARDING_SECONDS = 1


def choose_device(settings: ServerSettings) -> Device:
    gpus = int(ray.cluster_resources().get("GPU", 0))
    if settings.device == "cpu" or (settings.device == "auto" and not gpus):
        return "cpu"
    needed = 1 if settings.share_one_gpu else settings.tensor_parallel_size
    if gpus < needed:
        remedy = "lower it" if gpus else "use --device cpu"
        raise StartupError(
            f"too few GPUs: --tensor-parallel-size {settings.tensor_parallel_size} needs {needed}, "
            f"and this machine has {gpus}; {remedy}"
        )
    return "cuda"


@asynccontextmanager
async def placed_replica(settings: ServerSettings, folder: Path, device: Device) -> AsyncIterator[str]:
    """Starts the ranks, and yields the address of rank 0 once all are ready. Leaving kills them."""
    size = settings.tensor_parallel_size
    engine = settings.for_engine(model=str(folder), device=device)
    gpus = 0.0 if device == "cpu" else 1.0
    if settings.share_one_gpu:
        gpus *= math.floor(100 / size) / 100
        engine.gpu_memory_utilization /= size
    group = ray.util.placement_group([{"CPU": 1, "GPU": gpus}] * size, strategy="PACK")
    actor_class = ray.remote(num_cpus=1, num_gpus=gpus)(RankActor)
    actors = [
        actor_class.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, index)).remote(
            _rank_environment(settings, index),
            engine,
            index,
            log_level=settings.log_level,
            readable_logs=sys.stderr.isatty(),
        )
        for index in range(size)
    ]
    try:
        yield await _start(actors)
    except StartupError:
        await asyncio.sleep(_LOG_FORWARDING_SECONDS)  # The ranks' last lines may say more.
        raise
    finally:
        for actor in actors:
            ray.kill(actor)
        ray.util.remove_placement_group(group)


def _rank_environment(settings: ServerSettings, index: int) -> dict[str, str]:
    # Ranks inherit this process's environment through Ray, which changes only these two.
    threads = min(8, max(1, (os.cpu_count() or 1) // settings.tensor_parallel_size))
    environment = {
        "HOME": str(Path.home()),
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads)),
    }
    if settings.share_one_gpu:
        # NCCL refuses two ranks on one card unless they seem to be on different hosts.
        environment |= {"NCCL_HOSTID": f"rank{index}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    return environment


async def _start(actors: list[Any]) -> str:
    with StartupProgress() as progress:
        [rendezvous] = await _call(actors[:1], "open_rendezvous")
        await _call(actors, "start", rendezvous)
        while True:
            statuses: list[RankStatus] = await _call(actors, "status")
            if error := next((status.error for status in statuses if status.error), None):
                raise StartupError(error)
            starting = [status for status in statuses if not status.ready]
            if not starting:
                assert statuses[0].address is not None
                return statuses[0].address
            progress.show(starting[0].phase, starting[0].fraction)
            await asyncio.sleep(_POLL_SECONDS)


async def _call(actors: list[Any], method: str, *arguments: Any) -> list[Any]:
    answers = []
    for index, answer in enumerate([actor.call.remote(method, *arguments) for actor in actors]):
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                answers.append(await answer)
        except TimeoutError:
            raise StartupError(f"rank {index} has not answered for {_ANSWER_SECONDS} s") from None
        except ray.exceptions.RayError as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise StartupError(f"rank {index} died while starting: {cause}") from None
    return answers
