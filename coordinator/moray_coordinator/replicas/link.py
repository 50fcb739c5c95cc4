"""The gRPC stream to one replica."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

import grpc

from moray_coordinator.errors import GenerationFailed, InvalidRequest, RequestError
from moray_coordinator.generation.request import FinishReason, TokenLogprobs, ValidRequest
from moray_coordinator.keyed_channel import KeyedChannel
from moray_coordinator.metrics import TOKEN_BOUNDS, Histogram
from moray_coordinator.replicas.generation import Generation
from moray_coordinator.replicas.watchdog import Watchdog
from moray_protos import replica_pb2 as pb
from moray_protos.replica_pb2_grpc import ReplicaStub
from moray_worker.contract.errors import StartupError

_CHANNEL_OPTIONS = [("grpc.max_receive_message_length", 64 * 2**20), ("grpc.enable_http_proxy", 0)]
_CONNECT_SECONDS = 60
_WATCH_SECONDS = 0.25
_TOKENS_PER_MESSAGE = 2**20
_NO_ADJUSTMENTS = pb.Adjustments(repetition_penalty=1)


class ReplicaLink:
    def __init__(
        self,
        channel: grpc.aio.Channel,
        info: pb.ReplicaInfo,
        watchdog: Watchdog,
        secret: str = "",
        number: int = 0,
    ) -> None:
        self.number = number
        self.info = info
        self.watchdog = watchdog
        self.generations: dict[int, Generation] = {}
        self.step_tokens = Histogram(TOKEN_BOUNDS)
        self._channel = channel
        self._stub = ReplicaStub(KeyedChannel(channel, secret))
        self._unsent: dict[int, Generation] = {}
        self._cancellations: list[int] = []
        self._resets_prefix_cache = False
        self._has_commands = asyncio.Event()

    @classmethod
    async def connect(
        cls, address: str, watchdog: Watchdog, secret: str = "", number: int = 0
    ) -> "ReplicaLink":
        channel = grpc.aio.insecure_channel(address, options=_CHANNEL_OPTIONS)
        try:
            stub = ReplicaStub(KeyedChannel(channel, secret))
            info = await stub.GetInfo(pb.InfoRequest(), timeout=_CONNECT_SECONDS)
        except grpc.aio.AioRpcError as error:
            await channel.close()
            raise StartupError(f"cannot reach the replica at {address}: {error.details()}") from None
        return cls(channel, info, watchdog, secret, number)

    async def load_tokenizer(self, tokenizer: pb.Tokenizer) -> None:
        with suppress(grpc.aio.AioRpcError):  # If the replica is gone, its stream will say why.
            await self._stub.LoadTokenizer(tokenizer, timeout=_CONNECT_SECONDS)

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
        tokens = 0
        while self._unsent and tokens < _TOKENS_PER_MESSAGE:
            generation = self._unsent.pop(next(iter(self._unsent)))
            commands.submissions.append(_submission(generation))
            tokens += len(generation.request.prompt) + len(generation.tokens)
            tokens += len(generation.request.grammar) + len(
                generation.request.logit_bias
            )  # They take room too.
        if not self._unsent:
            self._has_commands.clear()
        return commands

    async def _receive(self, call: grpc.aio.StreamStreamCall) -> str:
        try:
            while (update := await call.read()) is not grpc.aio.EOF:
                self._apply(update)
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
            if generation := find(generation_id):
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


def _submission(generation: Generation) -> pb.Submission:
    request = generation.request
    return pb.Submission(
        id=generation.id,
        request_id=request.request_id,
        prompt=request.prompt,
        generated=generation.tokens,
        max_tokens=request.max_tokens,
        stop_token_ids=sorted(request.stop_token_ids),
        adjustments=_adjustments(request),
        prompt_logprobs=None if generation.tokens else request.prompt_logprobs,
        cache_salt=request.cache_salt,
        skip_prefix_cache=request.skip_prefix_cache,
        snapshot_positions=request.snapshot_positions,
        sampling=pb.Sampling(
            temperature=request.temperature,
            top_k=request.top_k,
            top_p=request.top_p,
            min_p=request.min_p,
            seed=request.seed,
            logprobs=request.logprobs,
        ),
    )


def _adjustments(request: ValidRequest) -> pb.Adjustments | None:
    adjustments = pb.Adjustments(
        logit_bias=request.logit_bias,
        repetition_penalty=request.repetition_penalty,
        frequency_penalty=request.frequency_penalty,
        presence_penalty=request.presence_penalty,
        min_tokens=request.min_tokens,
        grammar=request.grammar,
    )
    return None if adjustments == _NO_ADJUSTMENTS else adjustments


def _logprobs(entry: pb.TokenLogprobs) -> TokenLogprobs:
    return TokenLogprobs(entry.logprob, entry.top_tokens[:], entry.top_logprobs[:])


def _outcome(ending: pb.Ending) -> FinishReason | RequestError:
    match ending.reason:
        case pb.Ending.STOP:
            return "stop"
        case pb.Ending.LENGTH:
            return "length"
        case pb.Ending.REFUSED:
            return InvalidRequest("prompt", f"cannot be run: {ending.message}")
    return GenerationFailed(ending.message)
