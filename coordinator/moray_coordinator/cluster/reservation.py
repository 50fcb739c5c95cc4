"""The resources and actors that one replica holds in Ray."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from moray_coordinator.cluster.rank_actor import RankActor

# Long enough for Ray to free what the replica held before a restart.
_PATIENCE_SECONDS = 5
_POLL_SECONDS = 0.05
_RELEASE_SECONDS = 3  # With Ray's head dead, its calls never return.


class Reservation:
    """Ray's calls block, so they run on a thread. There they run in order, and a release misses nothing."""

    def __init__(self, size: int, cpus: float, gpus: float) -> None:
        self.actors: list[Any] = []
        self._size = size
        self._bundle = {"CPU": cpus, "GPU": gpus}
        self._group: Any = None
        self._thread = ThreadPoolExecutor(1, "reservation")

    async def acquire(self, on_shortage: Callable[[str], None]) -> None:
        """On one node if one has room, and otherwise across nodes. It waits for as long as that takes."""
        if self._size > 1 and await self._run(self._fits_one_node):
            await self._run(self._request, "STRICT_PACK")
            if await self._is_granted_soon():
                return
        await self._run(self._request, "PACK")
        while not await self._is_granted_soon():
            on_shortage(await self._run(self._describe_shortage))

    async def add_rank(self, *arguments: Any, **options: Any) -> None:
        def add() -> None:
            place = PlacementGroupSchedulingStrategy(self._group, len(self.actors))
            needs = {"num_cpus": self._bundle["CPU"], "num_gpus": self._bundle["GPU"]}
            actor_class = ray.remote(**needs, scheduling_strategy=place)(RankActor)
            self.actors.append(actor_class.remote(*arguments, **options))

        await self._run(add)

    async def release(self) -> None:
        releasing = self._run(self._release)
        self._thread.shutdown(wait=False)
        await asyncio.wait([releasing], timeout=_RELEASE_SECONDS)  # It goes on if this wait ends first.
        if releasing.done():
            releasing.result()

    def _run(self, function: Callable[..., Any], *arguments: Any) -> asyncio.Future[Any]:
        return asyncio.wrap_future(self._thread.submit(function, *arguments))

    async def _is_granted_soon(self) -> bool:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while (await self._run(ray.util.placement_group_table, self._group)).get("state") != "CREATED":
            if time.monotonic() > deadline:
                return False
            await asyncio.sleep(_POLL_SECONDS)
        return True

    def _fits_one_node(self) -> bool:
        return any(
            all(node["Resources"].get(kind, 0) >= each * self._size for kind, each in self._bundle.items())
            for node in ray.nodes()
            if node["Alive"]
        )

    def _request(self, strategy: str) -> None:
        self._release()
        self._group = ray.util.placement_group([self._bundle] * self._size, strategy=strategy)

    def _describe_shortage(self) -> str:
        free, total = ray.available_resources(), ray.cluster_resources()
        needs = " and ".join(
            f"{each * self._size:g} {kind} "
            f"(the cluster has {total.get(kind, 0):g}, with {free.get(kind, 0):g} free)"
            for kind, each in self._bundle.items()
            if each >= 0.01
        )
        return f"waiting for {needs or 'Ray'}"

    def _release(self) -> None:
        for actor in self.actors:
            ray.kill(actor)
        if self._group is not None:
            ray.util.remove_placement_group(self._group)
