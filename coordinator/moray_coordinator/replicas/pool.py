"""Admits requests, routes them to replicas, and deals with the loss of one."""

import asyncio

import structlog

from moray_coordinator.errors import Overloaded, Unavailable
from moray_coordinator.replicas.affinity import PrefixAffinity
from moray_coordinator.replicas.generation import Generation
from moray_coordinator.replicas.link import ReplicaLink
from moray_coordinator.replicas.pacer import Pacer
from moray_coordinator.requests import ValidRequest
from moray_protos.replica_pb2 import ReplicaInfo

log = structlog.get_logger()


class ReplicaPool:
    def __init__(self, max_open_requests: int) -> None:
        self.links: list[ReplicaLink] = []
        self.open_generations: set[Generation] = set()
        self._max_open_requests = max_open_requests
        self._pacer = Pacer()
        self._affinity = PrefixAffinity()
        self._info: ReplicaInfo | None = None
        self._why_unavailable = "the server is starting"
        self._changed = asyncio.Event()

    @property
    def info(self) -> ReplicaInfo:
        """The limits that the replicas settled on."""
        if self._info is None:
            raise Unavailable(self._why_unavailable)
        return self._info

    async def wait_until(self, *, ready: bool) -> None:
        while bool(self.links) != ready:
            self._changed.clear()
            await self._changed.wait()

    async def serve_on(self, link: ReplicaLink) -> None:
        """Routes requests to this replica, and returns when it is lost."""
        self.links.append(link)
        self._info = link.info
        self._changed.set()
        why = "the server is stopping"
        try:
            cause = await link.run()
            why = f"the replica was lost: {cause}"
            log.error("replica lost", cause=cause, requests=len(link.generations))
        finally:
            self.links.remove(link)
            self._why_unavailable = why
            self._changed.set()
            for generation in link.generations.values():
                generation.end(Unavailable(why))

    def submit(self, request: ValidRequest) -> Generation:
        if not self.links:
            raise Unavailable(self._why_unavailable)
        if len(self.open_generations) >= self._max_open_requests:
            raise Overloaded(f"{self._max_open_requests} requests are open, which is the server's limit")
        generation = Generation(request, self._pacer)
        self.open_generations.add(generation)
        self._affinity.choose(self.links, request).submit(generation)
        return generation

    def reset_prefix_cache(self) -> None:
        """No request submitted after this finds what was cached before it."""
        self._affinity.forget()
        for link in self.links:
            link.reset_prefix_cache()

    def release(self, generation: Generation) -> None:
        """Every request ends here, however it ends. Safe to call twice."""
        self.open_generations.discard(generation)
        for link in self.links:
            link.cancel(generation)
