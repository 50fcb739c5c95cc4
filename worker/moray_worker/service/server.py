"""The replica's gRPC service, on rank 0."""

import contextlib
import hmac
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from queue import Empty
from typing import Any

import grpc

from moray_protos import replica_pb2, replica_pb2_grpc
from moray_worker.execution.timing import TimingError
from moray_worker.service.channel import Followers
from moray_worker.service.loop import EngineLoop, Outbox
from moray_worker.service.messages import update_from

_HEARTBEAT_SECONDS = 0.25
_TIMED_STEPS = 50
_MESSAGE_BYTES = 256 * 2**20
_OPTIONS = (
    ("grpc.max_receive_message_length", _MESSAGE_BYTES),
    ("grpc.max_send_message_length", _MESSAGE_BYTES),
    ("grpc.so_reuseport", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_ping_strikes", 0),
)


class ReplicaService(replica_pb2_grpc.ReplicaServicer):
    def __init__(self, loop: EngineLoop, followers: Followers, info: replica_pb2.ReplicaInfo) -> None:
        self._loop = loop
        self._followers = followers
        self._info = info
        self._streaming = threading.Lock()

    def GetInfo(
        self, request: replica_pb2.InfoRequest, context: grpc.ServicerContext
    ) -> replica_pb2.ReplicaInfo:
        self._abort_if_failed(context)
        return self._info

    def Exchange(
        self, commands: Iterator[replica_pb2.Commands], context: grpc.ServicerContext
    ) -> Iterator[replica_pb2.Update]:
        # A stream that has just been closed needs a moment to let go.
        if not self._streaming.acquire(timeout=1):
            context.abort(grpc.StatusCode.ALREADY_EXISTS, "the replica already has a stream")
        try:
            outbox = Outbox()
            self._loop.switch_to(outbox)
            threading.Thread(target=self._read, args=(commands, outbox), name="commands", daemon=True).start()
            yield from self._updates(outbox)
            self._abort_if_failed(context)
        finally:
            self._loop.switch_to(None)
            self._streaming.release()

    def LoadTokenizer(
        self, request: replica_pb2.Tokenizer, context: grpc.ServicerContext
    ) -> replica_pb2.TokenizerLoaded:
        self._loop.grammars.load_tokenizer(request.definition, request.eos_token_ids)
        return replica_pb2.TokenizerLoaded()

    def TimeDecode(
        self, request: replica_pb2.TimeDecodeRequest, context: grpc.ServicerContext
    ) -> replica_pb2.TimeDecodeResponse:
        steps = request.steps or _TIMED_STEPS
        timed = self._loop.time_decode(request.rows, request.context, steps, request.profile)
        while context.is_active() and not wait([timed], _HEARTBEAT_SECONDS).done:
            self._abort_if_failed(context)
        try:
            return timed.result(0)
        except (TimingError, TimeoutError) as error:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
            raise

    def _read(self, commands: Iterator[replica_pb2.Commands], outbox: Outbox) -> None:
        with contextlib.suppress(grpc.RpcError):
            for each in commands:
                self._loop.command(outbox, each)
        outbox.put(None)

    def _updates(self, outbox: Outbox) -> Iterator[replica_pb2.Update]:
        next_heartbeat = 0.0
        while self._loop.failure is None:
            try:
                output = outbox.get(timeout=max(0, next_heartbeat - time.monotonic()))
                if output is None:
                    return
                update = update_from(output)
            except Empty:
                update = replica_pb2.Update()
            if time.monotonic() >= next_heartbeat:
                update.heartbeat.CopyFrom(self._heartbeat())
                next_heartbeat = time.monotonic() + _HEARTBEAT_SECONDS
            yield update

    def _heartbeat(self) -> replica_pb2.Heartbeat:
        engine, followers, now = self._loop.engine, self._followers, time.monotonic()
        scheduler, speculator = engine.scheduler, engine.scheduler.speculator
        return replica_pb2.Heartbeat(
            finished_steps=[engine.finished_steps, *followers.finished_steps.values()],
            planned_steps=scheduler.steps,
            silent_seconds=[0, *(now - heard for heard in followers.last_heard.values())],
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            free_slots=scheduler.slots.available,
            total_slots=scheduler.slots.size,
            free_pages=scheduler.pages.available,
            total_pages=scheduler.pages.size,
            preemptions=scheduler.preemptions,
            prefix_cache_queries=scheduler.cache.queried_tokens,
            prefix_cache_hits=scheduler.cache.found_tokens,
            snapshots=len(scheduler.cache.store.on_device),
            host_snapshots=len(scheduler.cache.store.host.starts),
            drafted_rows=speculator.drafted_rows if speculator else 0,
            drafted_tokens=speculator.drafted_tokens if speculator else 0,
            accepted_drafts=speculator.accepted if speculator else (),
        )

    def _abort_if_failed(self, context: grpc.ServicerContext) -> None:
        if self._loop.failure is not None:
            context.abort(grpc.StatusCode.UNAVAILABLE, self._loop.failure)


class _OnlyOwnCoordinator(grpc.ServerInterceptor):
    def __init__(self, secret: str) -> None:
        self._expected = f"Bearer {secret}".encode()

    def intercept_service(self, continuation: Callable[[Any], Any], call: Any) -> Any:
        if hmac.compare_digest(
            dict(call.invocation_metadata).get("authorization", "").encode(), self._expected
        ):
            return continuation(call)
        return grpc.stream_stream_rpc_method_handler(
            lambda _, context: context.abort(
                grpc.StatusCode.UNAUTHENTICATED, "not this replica's coordinator"
            )
        )


def serve(service: ReplicaService, host: str, secret: str = "") -> tuple[grpc.Server, str]:
    """Starts the service on a free port of `host`. It stops if the server is dropped."""
    guards = [_OnlyOwnCoordinator(secret)] if secret else []
    threads = ThreadPoolExecutor(8, "replica")
    server = grpc.server(threads, interceptors=guards, options=_OPTIONS, maximum_concurrent_rpcs=8)
    replica_pb2_grpc.add_ReplicaServicer_to_server(service, server)
    port = server.add_insecure_port(f"{host}:0")
    server.start()
    return server, f"{host}:{port}"
