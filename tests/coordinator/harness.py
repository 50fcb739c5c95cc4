"""A real coordinator on a fake replica, on a thread of its own so that tests can be plain functions."""

import asyncio
import functools
import threading
from contextlib import AsyncExitStack

import grpc
import uvloop
from grpc_health.v1 import health_pb2, health_pb2_grpc

import moray
from moray_coordinator.frontends.access import OPEN
from moray_coordinator.frontends.http.server import serve_http
from tests.coordinator.fake_replica import FakeReplica, serve_coordinator, serve_replica

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@functools.cache
def _shared_loop():
    # grpc.aio wakes every loop that has ever used it, so all tests share one.
    loop = uvloop.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def run(coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, _shared_loop()).result(timeout=120)


def health_of(address, service=""):
    with grpc.insecure_channel(address) as channel:
        request = health_pb2.HealthCheckRequest(service=service)
        status = health_pb2_grpc.HealthStub(channel).Check(request, timeout=30).status
    return health_pb2.HealthCheckResponse.ServingStatus.Name(status)


class Harness:
    def __init__(self, folder, replica=None, access=OPEN, **options):
        self.replica = replica or FakeReplica()
        self._stack = AsyncExitStack()
        replica_address = run(self._stack.enter_async_context(serve_replica(self.replica)))
        coordinator = serve_coordinator(folder, replica_address, **options)
        self.coordinator, self.address = run(self._stack.enter_async_context(coordinator))
        self.url = run(self._stack.enter_async_context(serve_http(self.coordinator, "127.0.0.1", 0, access)))
        self.client = moray.Client(self.address, timeout=120)

    def is_idle(self):
        return not self.replica.running and not self.coordinator.pool.open_generations

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.client.close()
        run(self._stack.aclose())
