"""The real fleet, pool and front ends, with fake replicas in place of Ray and its ranks."""

import asyncio
import time
from contextlib import AsyncExitStack, asynccontextmanager

import moray
from moray_coordinator.coordinator import Coordinator
from moray_coordinator.frontends.access import Access
from moray_coordinator.frontends.grpc.cluster_service import ClusterService
from moray_coordinator.frontends.grpc.server import serve_grpc
from moray_coordinator.frontends.http.server import serve_http
from moray_coordinator.model import load_served_model
from moray_coordinator.replicas.fleet import Fleet
from moray_coordinator.replicas.pool import ReplicaPool
from moray_coordinator.replicas.replica import RankPlace
from moray_coordinator.server import watch_traffic
from moray_coordinator.settings import ServerSettings
from moray_coordinator.versions import Reloader, fix_version
from moray_protos import replica_pb2 as pb
from moray_worker.contract.errors import StartupError
from moray_worker.describe.metadata import open_checkpoint
from tests.coordinator.fake_replica import FakeReplica, serve_replica
from tests.coordinator.harness import run
from tests.waiting import wait_until

POISON = 13  # A replica dies on a prompt that holds this token.


class MortalReplica(FakeReplica):
    def step(self):
        if any(POISON in echo.prompt for echo in self.running.values()):
            self.broken = True
            return pb.Update()
        update = super().step()
        update.heartbeat.total_slots, update.heartbeat.free_slots = 512, 512 - len(self.running)
        return update


class FakeFleet:
    def __init__(self, folder, gpus=256, **settings):
        self.settings = ServerSettings(model=str(folder), **settings)
        self.replicas = {}  # The live ones, by number.
        self.launches = []  # Their times.
        self.can_start = True
        self.gpus = gpus  # A replica takes one.
        self.broken = set()  # Locations that do not load.
        self.served = []  # Each submission's request id, with the location of the weights that got it.
        self._stack = AsyncExitStack()
        run(self._start(folder))
        self.wait_for(self.settings.data_parallel_size)
        self.client = moray.Client(
            self.address,
            timeout=120,
            api_key=next((key.get_secret_value() for key in self.settings.api_key), None),
            ca_file=settings.get("ssl_certfile"),
        )

    async def _start(self, folder):
        access = Access.from_settings(self.settings)
        self.pool = ReplicaPool(self.settings.max_concurrent_requests, self.settings.failover_timeout_seconds)
        self.fleet = Fleet(self.pool, self.settings)
        checkpoint = open_checkpoint(folder, weights=False)
        self.coordinator = coordinator = Coordinator(
            load_served_model("tiny", checkpoint, self.settings), self.pool
        )
        reloader = Reloader(self.settings, checkpoint, coordinator, self.fleet)
        cluster = ClusterService(coordinator, self.fleet, reloader, access)
        watch_traffic(self._stack, coordinator, self.settings)
        enter = self._stack.enter_async_context
        self.address = await enter(serve_grpc(coordinator, "127.0.0.1", 0, access, cluster))
        self.url = await enter(serve_http(coordinator, "127.0.0.1", 0, access, self.settings.root_path))
        self._stack.push_async_callback(self.fleet.stop)
        self.fleet.start(self._launch, fix_version(self.settings, checkpoint))

    @asynccontextmanager
    async def _launch(self, replica, secret):
        self.launches.append(time.monotonic())
        while len(self.replicas) >= self.gpus:
            replica.report("waiting", "waiting for 1 GPU")
            await asyncio.sleep(0.01)
        if not self.can_start or replica.version.location in self.broken:
            raise StartupError("the card has fallen off the bus")
        replica.ranks = [RankPlace("127.0.0.1", 4242, "3")]
        self.replicas[replica.number] = MortalReplica(step_seconds=0.002)
        self.replicas[replica.number].on_submission = lambda each: self.served.append(
            (each.request_id, replica.version.location)
        )
        try:
            async with serve_replica(self.replicas[replica.number]) as address:
                yield address
        finally:
            del self.replicas[replica.number]

    def wait_for(self, count):
        wait_until(lambda: len(self.pool.links) == len(self.fleet.replicas) == count)

    def scale(self, count):
        async def scale():
            self.fleet.scale(count)
            await asyncio.sleep(0)

        run(scale())

    def busy_replica(self):
        return wait_until(lambda: next((each for each in list(self.replicas.values()) if each.running), None))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.client.close()
        run(self._stack.aclose())
