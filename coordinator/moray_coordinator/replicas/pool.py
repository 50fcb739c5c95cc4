"""Admits requests, routes them to replicas, and moves them when a replica is lost."""

import asyncio
import time
from collections.abc import Callable

import structlog

from moray_coordinator.errors import GenerationFailed, Overloaded, Unavailable
from moray_coordinator.replicas.affinity import PrefixAffinity
from moray_coordinator.replicas.blame import Blame
from moray_coordinator.replicas.generation import Generation
from moray_coordinator.replicas.link import ReplicaLink
from moray_coordinator.replicas.pacer import Pacer
from moray_coordinator.replicas.version import Version, VersionTie
from moray_protos.replica_pb2 import ReplicaInfo, Tokenizer
from moray_worker.contract.request import Request

log = structlog.get_logger()

_POLL_SECONDS = 0.05
_SECONDS_FOR_EACH_HELD = 5e-5  # So that going over thousands does not keep the event loop.
_STOPPING = "the server is stopping"


class ReplicaPool:
    def __init__(self, max_open_requests: int, failover_seconds: float = 0) -> None:
        """A request waits for `failover_seconds` while there is no replica."""
        self.links: list[ReplicaLink] = []  # Those that take new requests.
        self.open_generations: set[Generation] = set()
        self.held: dict[Generation, float] = {}  # Those on no replica, and since when. Oldest first.
        self.tokenizer: Tokenizer | None = None  # Each replica is given it, for grammars.
        self.stopping = False
        self.lost_replicas = 0
        self.moved_requests = 0
        self._max_open_requests = max_open_requests
        self._failover_seconds = failover_seconds
        self.connected: list[ReplicaLink] = []  # Draining ones too.
        self._pacer = Pacer()
        self._affinity = PrefixAffinity()
        self._blame = Blame()
        self._info: ReplicaInfo | None = None
        self._why_unavailable = "the server is starting"
        self._changed = asyncio.Event()
        self._retry: asyncio.TimerHandle | None = None

    @property
    def ready(self) -> bool:
        return bool(self.links) and not self.stopping

    @property
    def info(self) -> ReplicaInfo:
        """The limits of the smallest replica, so that a request that fits can move to any other."""
        if self._info is None:
            raise Unavailable(self._why_unavailable)
        return self._info

    async def wait_until(self, *, ready: bool) -> None:
        while self.ready != ready:
            self._changed.clear()
            await self._changed.wait()

    async def serve_on(self, link: ReplicaLink) -> str:
        """Routes requests to this replica until it is lost, and says why. Cancelled, it moves them too."""
        self.connected.append(link)
        self._links_changed()
        try:
            cause = await link.run()
            self._record_loss(link, cause)
            return cause
        finally:
            self.connected.remove(link)
            self.moved_requests += len(link.generations)
            self.held.update(dict.fromkeys(link.generations.values(), time.monotonic()))
            link.generations.clear()
            self._links_changed()

    async def drain_replica(self, link: ReplicaLink, seconds: float) -> None:
        """Gives it no more requests, and waits for those that it has."""
        link.is_draining = True
        self._links_changed()
        await _wait(lambda: not link.generations, seconds)

    async def drain(self, seconds: float) -> None:
        """Refuses new requests, waits for the open ones, and ends those that are left."""
        self.stopping = True
        self._changed.set()
        if self.open_generations and seconds:
            log.info("draining", requests=len(self.open_generations), seconds=seconds)
        await _wait(lambda: not self.open_generations, seconds)
        for generation in list(self.open_generations):
            self.release(generation)
            if generation.ending is None:
                generation.end(Unavailable(_STOPPING))

    def submit(self, request: Request, tie: VersionTie | None = None) -> Generation:
        if self.stopping:
            raise Unavailable(_STOPPING)
        if not self.links and not self._failover_seconds:
            raise Unavailable(self._why_unavailable)
        if len(self.open_generations) >= self._max_open_requests:
            raise Overloaded(f"{self._max_open_requests} requests are open, which is the server's limit")
        generation = Generation(request, self._pacer, tie)
        self.resubmit(generation)
        return generation

    def resubmit(self, generation: Generation) -> None:
        """For one that was admitted once, and is on no replica."""
        self.open_generations.add(generation)
        if not self._place(generation):
            self.held[generation] = time.monotonic()
            self._place_later()

    def needs(self, version: Version) -> bool:
        return any(each.tie.version == version and each.needs_replica for each in self.open_generations)

    def give_up(self, version: Version) -> None:
        """No replica will have these weights again. Calls that have had no token yet may use others."""
        for tie in {each.tie for each in self.open_generations if each.tie.version == version}:
            if tie.has_tokens:
                tie.is_broken = True
            else:
                tie.version = None
        self._place_held()

    def reset_prefix_cache(self) -> None:
        """No request submitted after this finds what was cached before it."""
        self._affinity.forget()
        for link in self.links:
            link.reset_prefix_cache()

    def release(self, generation: Generation) -> None:
        """Every request ends here, however it ends. Safe to call twice."""
        self.open_generations.discard(generation)
        self.held.pop(generation, None)
        generation.give_up_turn()
        for link in self.connected:
            link.cancel(generation)

    def _record_loss(self, link: ReplicaLink, cause: str) -> None:
        log.error("replica lost", replica=link.number, cause=cause, requests=len(link.generations))
        self.lost_replicas += 1
        self._why_unavailable = f"the replica was lost: {cause}"
        for generation, losses in self._blame.judge(link).items():
            del link.generations[generation.id]
            generation.end(GenerationFailed(f"{losses} replicas died while running this request: {cause}"))

    def _links_changed(self) -> None:
        self.links = [link for link in self.connected if not link.is_draining]
        if self.links:
            self._info = min((link.info for link in self.links), key=lambda info: info.max_model_len)
        self._changed.set()
        self._place_held()

    def _place_held(self) -> None:
        now = time.monotonic()
        for generation, since in list(self.held.items()):
            if generation.tie.is_broken:
                del self.held[generation]
                generation.end(Unavailable("the weights that began this reply can no longer be loaded"))
            elif self._place(generation):
                del self.held[generation]
            elif any(generation.tie.version in (None, link.version) for link in self.connected):
                self.held[generation] = now  # Its deadline runs only while there is no replica.
            elif now - since >= self._failover_seconds:
                del self.held[generation]
                generation.end(Unavailable(self._why_unavailable))
        self._place_later()

    def _place_later(self) -> None:
        if self.held and self._retry is None:
            seconds = _POLL_SECONDS + len(self.held) * _SECONDS_FOR_EACH_HELD
            self._retry = asyncio.get_running_loop().call_later(seconds, self._place_again)

    def _place_again(self) -> None:
        self._retry = None
        self._place_held()

    def _place(self, generation: Generation) -> bool:
        links, tie = self.links, generation.tie
        if tie.version:
            alike = [link for link in self.connected if link.version == tie.version]
            links = [link for link in alike if not link.is_draining] or alike
        if is_suspect := self._blame.is_suspect(generation):
            links = list(filter(self._blame.can_try_on, links))
        if not links:
            return False
        link = self._affinity.choose(links, generation.request)
        if is_suspect:
            self._blame.try_on(link, generation)
        tie.version = link.version
        link.submit(generation)
        return True


async def _wait(is_over: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not is_over() and time.monotonic() < deadline:
        await asyncio.sleep(_POLL_SECONDS)
