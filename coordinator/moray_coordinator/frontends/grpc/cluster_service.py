"""The `moray.v1.Cluster` service."""

import grpc
import structlog
from grpc.aio import ServicerContext

from moray_coordinator import __version__
from moray_coordinator.coordinator import Coordinator
from moray_coordinator.frontends.access import Access, authorization_in
from moray_coordinator.replicas.fleet import Fleet
from moray_coordinator.replicas.replica import Replica
from moray_coordinator.settings import MAX_REPLICAS
from moray_coordinator.versions import Reloader
from moray_protos import cluster_pb2 as pb
from moray_worker.contract.errors import StartupError

log = structlog.get_logger()


class ClusterService:
    def __init__(self, coordinator: Coordinator, fleet: Fleet, reloader: Reloader, access: Access) -> None:
        self._coordinator = coordinator
        self._fleet = fleet
        self._reloader = reloader
        self._access = access

    async def GetStatus(self, message: pb.GetStatusRequest, context: ServicerContext) -> pb.ClusterStatus:
        return self._status()

    async def Scale(self, message: pb.ScaleRequest, context: ServicerContext) -> pb.ClusterStatus:
        await self._allow("scaling", context)
        if not 1 <= message.replicas <= MAX_REPLICAS:
            await context.abort(
                grpc.StatusCode.INVALID_ARGUMENT, f"replicas must be from 1 to {MAX_REPLICAS}"
            )
        log.info("scaling", replicas=message.replicas)
        self._fleet.scale(message.replicas)
        return self._status()

    async def Reload(self, message: pb.ReloadRequest, context: ServicerContext) -> pb.ClusterStatus:
        await self._allow("reloading", context)
        try:
            await self._reloader.begin(message.model, message.revision)
        except StartupError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"{error!s:.2000}")
        return self._status()

    async def _allow(self, action: str, context: ServicerContext) -> None:
        if not self._access.is_admin(authorization_in(context.invocation_metadata())):
            remedy = "" if self._access.admin_key else ", and this server was started without one"
            cause = f"{action} needs the --admin-key{remedy}"
            self._coordinator.calls.note("grpc", "PERMISSION_DENIED", cause)
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, cause)
        if self._coordinator.pool.stopping:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the server is stopping")

    def _status(self) -> pb.ClusterStatus:
        pool = self._coordinator.pool
        return pb.ClusterStatus(
            model=self._coordinator.model.name,
            version=__version__,
            ready=pool.ready,
            stopping=pool.stopping,
            wanted_replicas=self._fleet.wanted,
            open_requests=len(pool.open_generations),
            held_requests=len(pool.held),
            replicas=map(_describe, self._fleet.replicas),
            checkpoint=self._fleet.version.identity if self._fleet.version.location else "",
            reload_state=self._reloader.state,
            reload_failure=self._reloader.failure,
        )


def _describe(replica: Replica) -> pb.ReplicaStatus:
    status = pb.ReplicaStatus(
        number=replica.number,
        state=replica.state,
        detail=replica.detail,
        restarts=replica.restarts,
        checkpoint=replica.version.identity,
        ranks=[pb.RankStatus(**rank._asdict()) for rank in replica.ranks],
    )
    if replica.link:
        info, beat = replica.link.info, replica.link.watchdog.heartbeat
        for rank, card in zip(status.ranks, info.cards, strict=False):
            rank.card = card
        status.kernels.update(info.kernels)
        status.running_requests, status.waiting_requests = beat.running, beat.waiting
        status.used_slots, status.total_slots = beat.total_slots - beat.free_slots, beat.total_slots
        status.used_pages, status.total_pages = beat.total_pages - beat.free_pages, beat.total_pages
        if beat.prefix_cache_queries:
            status.prefix_hit_rate = beat.prefix_cache_hits / beat.prefix_cache_queries
        status.speculation = info.speculation
        if beat.drafted_rows:
            status.acceptance_length = 1 + sum(beat.accepted_drafts) / beat.drafted_rows
    return status
