"""Keeps the wanted number of replicas alive: starts them, restarts them and retires them."""

import asyncio
import itertools
import secrets
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import structlog

from moray_coordinator.replicas.link import ReplicaLink
from moray_coordinator.replicas.pool import ReplicaPool
from moray_coordinator.replicas.watchdog import Watchdog
from moray_coordinator.settings import ServerSettings
from moray_worker.contract.errors import StartupError

log = structlog.get_logger()

State = Literal["waiting", "starting", "ready", "restarting", "draining"]

FIRST_DELAY_SECONDS = 0.5
_LONGEST_DELAY_SECONDS = 60
_STEADY_SECONDS = 30  # A replica that has served for this long starts its back-off afresh.


class RankPlace(NamedTuple):
    node: str
    pid: int
    gpu: str  # Its index on the node, or empty.


@dataclass(eq=False)
class Replica:
    """One place in the fleet, which outlives the processes that fill it."""

    number: int
    state: State = "starting"
    detail: str = "starting"  # The phase of a start, what it waits for, or why it was lost.
    fraction: float | None = None
    restarts: int = 0
    ranks: list[RankPlace] = field(default_factory=list)
    link: ReplicaLink | None = None

    def report(self, state: State, detail: str = "", fraction: float | None = None) -> None:
        self.state, self.detail, self.fraction = state, detail, fraction


Launch = Callable[[Replica, str], AbstractAsyncContextManager[str]]
"""Starts ranks that obey only the given secret, and yields rank 0's address. Leaving kills them."""


class Fleet:
    def __init__(self, pool: ReplicaPool, settings: ServerSettings) -> None:
        self.wanted = settings.data_parallel_size
        self.failure: Exception | None = None  # Why the first start failed, if it did.
        self._pool = pool
        self._settings = settings
        self._launch: Launch | None = None
        self._lives: dict[Replica, asyncio.Task[None]] = {}
        self._retirements: dict[Replica, asyncio.Task[None]] = {}
        self._has_served = False

    @property
    def replicas(self) -> list[Replica]:
        return sorted(self._lives, key=lambda replica: replica.number)

    def start(self, launch: Launch) -> None:
        self._launch = launch
        self.scale(self.wanted)

    def scale(self, wanted: int) -> None:
        self.wanted = wanted
        if self._launch is None:
            return
        staying = [replica for replica in self._lives if replica not in self._retirements]
        staying.sort(key=lambda replica: (replica.link is None, replica.number))
        for replica in staying[wanted:]:
            self._retirements[replica] = asyncio.create_task(self._retire(replica))
        taken = {replica.number for replica in self._lives}
        free_numbers = (number for number in itertools.count() if number not in taken)
        for replica in map(Replica, itertools.islice(free_numbers, max(0, wanted - len(staying)))):
            self._lives[replica] = asyncio.create_task(self._keep_alive(replica, self._launch))

    async def stop(self) -> None:
        self._launch = None
        tasks = [*self._retirements.values(), *self._lives.values()]
        for task in tasks:
            if not task.cancelling():  # A second cancellation would cut its clean-up short.
                task.cancel()
        if tasks:
            await asyncio.wait(tasks)

    async def _retire(self, replica: Replica) -> None:
        replica.report("draining")
        if replica.link:
            await self._pool.drain_replica(replica.link, self._settings.shutdown_timeout)
        life = self._lives[replica]
        life.cancel()  # The pool moves the requests that are left.
        await asyncio.wait([life])
        del self._lives[replica], self._retirements[replica]
        log.info("replica removed", replica=replica.number)

    async def _keep_alive(self, replica: Replica, launch: Launch) -> None:
        delay = FIRST_DELAY_SECONDS
        while replica not in self._retirements:
            try:
                if await self._live_once(replica, launch) > _STEADY_SECONDS:
                    delay = FIRST_DELAY_SECONDS
            except Exception as error:
                if not self._has_served:  # So the fault is probably in the settings or the model.
                    self.failure = self.failure or error
                    return
                unexpected = None if isinstance(error, StartupError) else error
                log.error(
                    "replica did not start", replica=replica.number, cause=str(error), exc_info=unexpected
                )
                replica.report("restarting", str(error))
            replica.ranks = []
            replica.restarts += 1
            await asyncio.sleep(delay)
            delay = min(2 * delay, _LONGEST_DELAY_SECONDS)

    async def _live_once(self, replica: Replica, launch: Launch) -> float:
        """The seconds for which it served. It is taken down whole, which frees the survivors' memory."""
        secret = secrets.token_hex(32)
        replica.report("starting", "starting")
        async with launch(replica, secret) as address:
            watchdog = Watchdog(self._settings.rank_timeout_seconds, self._settings.step_timeout_seconds)
            replica.link = await ReplicaLink.connect(address, watchdog, secret, replica.number)
            replica.report("ready")
            log.info("replica joined", replica=replica.number, nodes=[rank.node for rank in replica.ranks])
            self._has_served, since = True, time.monotonic()
            try:
                replica.report("restarting", await self._pool.serve_on(replica.link))
            finally:
                replica.link = None
            return time.monotonic() - since
