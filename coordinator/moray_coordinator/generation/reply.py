"""The stream of chunks that every front end reads."""

import time
from collections.abc import Callable
from copy import copy
from types import TracebackType

import structlog

from moray_coordinator.errors import RequestError
from moray_coordinator.generation.pipeline import OutputPipeline
from moray_coordinator.generation.request import Chunk, FinishReason, ValidRequest
from moray_coordinator.metrics import Metrics
from moray_coordinator.replicas.pool import ReplicaPool

log = structlog.get_logger()


class Reply:
    """Entering it submits the request, and leaving it frees the request, finished or not.

    with coordinator.reply_to(request) as reply:
        async for chunk in reply: ...
    """

    def __init__(
        self, request: ValidRequest, pool: ReplicaPool, pipeline: OutputPipeline, metrics: Metrics
    ) -> None:
        self.request = request
        self.completion_tokens = 0
        self._pool = pool
        self._pipeline = pipeline
        self._metrics = metrics
        self._first_token_at = self._last_token_at = 0.0
        self._finish_reason: FinishReason | None = None

    def __enter__(self) -> "Reply":
        self._generation = self._pool.submit(self.request)
        log.debug("request started", request_id=self.request.request_id, tokens=len(self.request.prompt))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._pool.release(self._generation)
        self._generation.listener = None  # It refers to this reply, and a cycle would wait for the collector.
        about = {"request_id": self.request.request_id, "tokens": self.completion_tokens}
        if isinstance(error, RequestError):
            log.warning("request failed", **about, cause=str(error))
        else:
            log.debug("request ended", **about, reason=self._finish_reason or "cancelled")
            if not self._finish_reason:
                self._metrics.successes["abort"] += 1

    def pace_for_grpc(self, listener: Callable[[], None] | None = None) -> None:
        """Says that each chunk will be a gRPC message, which the pacer has to space out.

        A `listener` is called whenever it is time for `take_chunk`. The reply can then not be iterated.
        """
        self._generation.streams_over_grpc = True
        self._generation.listener = listener

    def abort(self) -> None:
        """Ends the reply from outside. Its reader gets the tokens so far, and that finish reason."""
        if self._generation.ending is None:
            self._pool.release(self._generation)
            self._generation.end("abort")

    @property
    def has_ended(self) -> bool:
        """No more tokens will come, though some may be unread."""
        return self._generation.ending is not None

    @property
    def reasoning_tokens(self) -> int:
        return self._pipeline.reasoning_tokens

    @property
    def cached_tokens(self) -> int:
        """Prompt tokens that came from the prefix cache. Known from the first chunk on."""
        return self._generation.cached_tokens

    def __aiter__(self) -> "Reply":
        return self

    async def __anext__(self) -> Chunk:
        if self._finish_reason:
            raise StopAsyncIteration
        while True:
            await self._generation.wait_for_news()
            if chunk := self.take_chunk():
                self.count_as_sent(chunk)
                return chunk

    def take_chunk(self) -> Chunk | None:
        """What is new, if anything is."""
        generation, read = self._generation, self.completion_tokens
        tokens, ending = generation.tokens[read:].tolist(), generation.ending
        if self._finish_reason or not (tokens or ending):
            return None
        if isinstance(ending, RequestError):
            if not tokens:
                raise ending
            ending = None  # The tokens that came before the failure go out first.
        chunk = self._pipeline.feed(tokens, ending)
        self.completion_tokens += len(chunk.token_ids)
        self._finish_reason = chunk.finish_reason
        if generation.logprobs:
            chunk.logprobs = generation.logprobs[: len(chunk.token_ids)]
            generation.logprobs.clear()
        if not read:
            chunk.prompt_logprobs = generation.prompt_logprobs
        return chunk

    def count_as_sent(self, chunk: Chunk) -> None:
        """Puts the chunk that was taken last into the metrics."""
        tokens = len(chunk.token_ids)
        self._measure(tokens, tokens == self.completion_tokens)

    def _measure(self, tokens: int, is_first: bool) -> None:
        metrics, now = self._metrics, time.monotonic()
        if is_first:
            self._first_token_at = now
            metrics.count_start(
                len(self.request.prompt), now - self.request.arrived_at, self._generation.queued_seconds
            )
        elif tokens:
            metrics.between_tokens.observe((now - self._last_token_at) / tokens, tokens)
        self._last_token_at = now
        metrics.generation_tokens += tokens
        if self._finish_reason:
            seconds = now - self.request.arrived_at, now - self._first_token_at
            metrics.count_end(self._finish_reason, self.completion_tokens, *seconds)

    async def whole(self) -> Chunk:
        """The joined stream."""
        joined = JoinedChunks()
        async for chunk in self:
            joined.add(chunk)
        return joined.whole()


class JoinedChunks:
    def __init__(self) -> None:
        self._whole = Chunk()
        self._pieces: list[list[str]] = []  # Of each part.

    def add(self, chunk: Chunk) -> None:
        whole = self._whole
        for part in chunk.parts:
            if not (whole.parts and part.carries_on(whole.parts[-1])):
                whole.parts.append(copy(part))
                self._pieces.append([])
            self._pieces[-1].append(part.text)
        whole.token_ids += chunk.token_ids
        whole.logprobs += chunk.logprobs
        whole.prompt_logprobs = whole.prompt_logprobs or chunk.prompt_logprobs
        whole.finish_reason, whole.stop_reason = chunk.finish_reason, chunk.stop_reason

    def whole(self) -> Chunk:
        for part, pieces in zip(self._whole.parts, self._pieces, strict=True):
            part.text = "".join(pieces)
        return self._whole
