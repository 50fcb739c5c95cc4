"""The gRPC stream to one replica."""

import asyncio
from array import array
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from moray_coordinator.errors import GenerationFailed, InvalidRequest, RequestError
from moray_coordinator.histogram import STEP_BOUNDS, Histogram
from moray_coordinator.keyed_channel import KeyedChannel
from moray_coordinator.replicas.generation import FinishReason, Generation
from moray_coordinator.replicas.version import Version
from moray_coordinator.replicas.watchdog import Watchdog
from moray_protos import replica_pb2 as pb
from moray_protos.replica_pb2_grpc import ReplicaStub
from moray_worker.contract.errors import StartupError
from moray_worker.contract.request import Logprobs
from moray_worker.contract.sampling import Sampling

_CHANNEL_OPTIONS = [("grpc.max_receive_message_length", 64 * 2**20), ("grpc.enable_http_proxy", 0)]
_CONNECT_SECONDS = 60
_WATCH_SECONDS = 0.25
_PASSES_TO_A_READER = 2  # Of the event loop.
_BYTES_PER_MESSAGE = 2**19  # Streams wait while one is written.
_BYTES_FOR_A_SUBMISSION = 2**10  # Its fixed cost, as if it were this much longer.
_REPLICAS_OPTIONS = {name: vars(Sampling())[name] for name in pb.Sampling.DESCRIPTOR.fields_by_name}


class ReplicaLink:
    def __init__(self, address: str, watchdog: Watchdog, secret: str = "", number: int = 0) -> None:
        self.number = number
        self.info = pb.ReplicaInfo()
        self.version = Version("")
        self.is_draining = False
        self.watchdog = watchdog
        self.generations: dict[int, Generation] = {}
        self.step_tokens = Histogram(STEP_BOUNDS)
        self._address = address
        self._channel = grpc.aio.insecure_channel(address, options=_CHANNEL_OPTIONS)
        self._stub = ReplicaStub(KeyedChannel(self._channel, secret))
        self._unsent: dict[int, Generation] = {}
        self._cancellations: list[int] = []
        self._resets_prefix_cache = False
        self._has_commands = asyncio.Event()

    async def connect(self, tokenizer: pb.Tokenizer | None) -> None:
        try:
            self.info = await self._stub.GetInfo(pb.InfoRequest(), timeout=_CONNECT_SECONDS)
            if tokenizer:
                await self._stub.LoadTokenizer(tokenizer, timeout=_CONNECT_SECONDS)
        except grpc.aio.AioRpcError as error:
            await self._channel.close()
            raise StartupError(f"cannot reach the replica at {self._address}: {error.details()}") from None

    def submit(self, generation: Generation) -> None:
        self.generations[generation.id] = self._unsent[generation.id] = generation
        self._has_commands.set()

    def cancel(self, generation: Generation) -> None:
        """Does nothing if the generation has ended or runs elsewhere."""
        if self.generations.pop(generation.id, None) and not self._unsent.pop(generation.id, None):
            self._cancellations.append(generation.id)
            self._has_commands.set()

    def reset_prefix_cache(self) -> None:
        self._resets_prefix_cache = True
        self._has_commands.set()

    async def time_decode(self, rows: int, context: int, profile: bool = False) -> pb.TimeDecodeResponse:
        request = pb.TimeDecodeRequest(rows=rows, context=context, profile=profile)
        try:
            return await self._stub.TimeDecode(request)
        except grpc.aio.AioRpcError as error:
            raise GenerationFailed(error.details()) from None

    async def run(self) -> str:
        """Carries requests until the replica is lost, and says why. `generations` are those left over."""
        call = self._stub.Exchange()
        receiving = asyncio.create_task(self._receive(call))
        watching = asyncio.create_task(self._watch())
        sending = asyncio.create_task(self._send(call.write))
        try:
            done, _ = await asyncio.wait([receiving, watching], return_when=asyncio.FIRST_COMPLETED)
            return done.pop().result()
        finally:
            for task in (receiving, watching, sending):
                task.cancel()
            await self._channel.close()

    async def _watch(self) -> str:
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            if problem := self.watchdog.check_after(_WATCH_SECONDS):
                return problem

    async def _send(self, write: Callable[[pb.Commands], Awaitable[None]]) -> None:
        try:
            while True:
                await self._has_commands.wait()
                await write(self._take_commands())
        except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
            return  # The stream has ended, and its reader reports why.

    def _take_commands(self) -> pb.Commands:
        commands = pb.Commands(cancellations=self._cancellations)
        self._cancellations = []
        commands.reset_prefix_cache, self._resets_prefix_cache = self._resets_prefix_cache, False
        size = 0
        grammars: dict[str, int] = {}
        while self._unsent and size < _BYTES_PER_MESSAGE:
            generation = self._unsent.pop(next(iter(self._unsent)))
            submission = commands.submissions.add(**_submission(generation))
            if grammar := generation.request.grammar:
                submission.grammar = grammars.setdefault(grammar, len(grammars))
            size += (
                submission.ByteSize() + _BYTES_FOR_A_SUBMISSION + (len(grammar) if submission.grammar else 0)
            )
        commands.grammars.extend(grammars)
        if not self._unsent:
            self._has_commands.clear()
        return commands

    async def _receive(self, call: grpc.aio.StreamStreamCall) -> str:
        try:
            while (update := await call.read()) is not grpc.aio.EOF:
                self._apply(update)
                # First tokens go out before the next read is set up, which takes as long as sending them.
                for _ in range(_PASSES_TO_A_READER if update.queued_seconds else 0):
                    await asyncio.sleep(0)
        except grpc.aio.AioRpcError as error:
            return error.details() or error.code().name
        return "the replica closed its stream"

    def _apply(self, update: pb.Update) -> None:
        # Ids that are unknown here belong to requests that were cancelled a moment ago.
        find = self.generations.get
        for generation_id, count in update.cached_tokens.items():
            if (generation := find(generation_id)) and not generation.tokens:
                generation.cached_tokens = count
        for generation_id, seconds in update.queued_seconds.items():
            if (generation := find(generation_id)) and not generation.tokens:
                generation.queued_seconds = seconds
        for scored in update.prompt_logprobs:
            if generation := find(scored.id):
                generation.prompt_logprobs[scored.position - 1 :] = map(_logprobs, scored.entries)
        if update.step_tokens:
            self.step_tokens.observe(update.step_tokens)
        for entry in update.logprobs:
            if generation := find(update.ids[entry.index]):
                generation.logprobs.append(_logprobs(entry))
        for generation_id, token in zip(update.ids, update.tokens, strict=True):
            if generation := find(generation_id):
                generation.add_token(token)
        for ending in update.endings:
            if generation := self.generations.pop(ending.id, None):
                generation.end(_outcome(ending))
        if update.HasField("heartbeat"):
            self.watchdog.hear(update.heartbeat)


def _submission(generation: Generation) -> dict[str, Any]:
    request, asked = generation.request, vars(generation.request.sampling)
    return {
        "id": generation.id,
        "request_id": request.label,
        "prompt": array("i", request.prompt).tobytes(),
        "generated": generation.tokens,
        "max_tokens": request.max_tokens,
        "stop_token_ids": sorted(request.stop_token_ids),
        "snapshot_positions": request.snapshot_positions,
        "barred": [{"ids": ids} for ids in request.barred],
        "sampling": {name: asked[name] for name, usual in _REPLICAS_OPTIONS.items() if asked[name] != usual},
    }


def _logprobs(entry: pb.TokenLogprobs) -> Logprobs:
    if not entry.top_tokens:
        return Logprobs(entry.logprob, (), ())
    return Logprobs(entry.logprob, array("i", entry.top_tokens), array("f", entry.top_logprobs))


def _outcome(ending: pb.Ending) -> FinishReason | RequestError:
    match ending.reason:
        case pb.Ending.STOP:
            return "stop"
        case pb.Ending.LENGTH:
            return "length"
        case pb.Ending.REFUSED:
            return InvalidRequest("prompt", f"cannot be run: {ending.message}")
    return GenerationFailed(ending.message)
