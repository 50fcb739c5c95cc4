"""The chunks that every front end reads.

with await coordinator.replies_to(request) as replies:
    async for index, chunk in replies: ...
"""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial

import structlog

from moray_coordinator.activity import without_quotations
from moray_coordinator.errors import RequestError
from moray_coordinator.generation.pipeline import OutputPipeline
from moray_coordinator.generation.request import Chunk, ValidRequest
from moray_coordinator.metrics import Metrics, Outcome
from moray_coordinator.replicas.generation import FinishReason
from moray_coordinator.replicas.pool import ReplicaPool
from moray_coordinator.replicas.version import VersionTie

log = structlog.get_logger()

# A call with thousands of replies, or a reader that fell far behind, must not keep the event loop.
_CHUNKS_IN_A_TURN = 16
_MOST_LOGPROBS_IN_A_CHUNK = 128


class Reply:
    """One sample of one prompt."""

    def __init__(
        self, request: ValidRequest, pool: ReplicaPool, pipeline: OutputPipeline, metrics: Metrics
    ) -> None:
        self.request = request
        self.pipeline = pipeline
        self.completion_tokens = 0
        self._pool = pool
        self.metrics = metrics
        self._first_token_seconds: float | None = None
        self._last_token_at = 0.0
        self._finish_reason: FinishReason | None = None

    def submit(self, listener: Callable[[], None], tie: VersionTie) -> None:
        self.generation = self._pool.submit(self.request, tie)
        self.generation.listener, self.generation.may_rewind = listener, self.pipeline.has_thinking_budget
        for watcher in self.metrics.watchers:
            watcher.began(self.request)

    def release(self, error: BaseException | None) -> None:
        self._pool.release(self.generation)
        self.generation.listener = None  # It refers to this reply, and a cycle would wait for the collector.
        if self._finish_reason:
            return
        if isinstance(error, RequestError) and error is self.generation.ending:
            log.warning("request failed", request_id=self.request.label, cause=without_quotations(error))
        self._count_end("error" if isinstance(error, RequestError) else "cancelled")

    def abort(self) -> None:
        """Ends the reply from outside. Its reader gets the tokens so far, and that finish reason."""
        if self.generation.ending is None:
            self._pool.release(self.generation)
            self.generation.end("abort")

    @property
    def has_begun(self) -> bool:
        return bool(self.completion_tokens or self._finish_reason)

    @property
    def has_news(self) -> bool:
        unread = len(self.generation.tokens) > self.completion_tokens
        return not self._finish_reason and (unread or self.generation.ending is not None)

    def take_chunk(self) -> Chunk:
        generation, read = self.generation, self.completion_tokens
        end = read + _MOST_LOGPROBS_IN_A_CHUNK if generation.logprobs else len(generation.tokens)
        tokens = generation.tokens[read:end].tolist()
        ending = generation.ending if end >= len(generation.tokens) else None
        if isinstance(ending, RequestError):
            if not tokens:
                raise ending
            ending = None  # The tokens that came before the failure go out first.
        chunk = self.pipeline.feed(tokens, ending)
        count = len(chunk.token_ids)
        self.completion_tokens += count
        self._finish_reason = chunk.finish_reason
        if generation.logprobs:
            chunk.logprobs = generation.logprobs[:count]
            del generation.logprobs[:count]
        if self.pipeline.is_out_of_thought:
            self._close_thought()
            if not count:
                return self.take_chunk()
        if chunk.finish_reason:
            generation.may_rewind = False
        if chunk.finish_reason and generation.ending is None:  # A stop string. The call may go on for long.
            self._pool.release(generation)
        self._measure(count, not read)
        return chunk

    def _close_thought(self) -> None:
        """Drops what the model went on to think, and has it carry on from the closing tokens instead."""
        request, kept = self.request, self.completion_tokens
        assert request.thought_end
        closing = request.thought_end.closing[: request.max_tokens - kept]
        self.pipeline.expect_closing(len(closing))
        self._pool.release(self.generation)
        self.generation.rewind(
            kept, closing, replace(request, barred=[*request.barred, *request.thought_end.openings])
        )
        self._pool.resubmit(self.generation)

    def _measure(self, tokens: int, is_first: bool) -> None:
        metrics, generation, now = self.metrics, self.generation, time.monotonic()
        if is_first:
            self._first_token_seconds = now - self.request.arrived_at
            waits = self._first_token_seconds, generation.queued_seconds
            metrics.count_start(len(self.request.prompt), generation.cached_tokens, *waits)
        elif tokens:
            metrics.between_tokens.observe((now - self._last_token_at) / tokens, tokens)
        self._last_token_at = now
        metrics.generation_tokens += tokens
        if self._finish_reason:
            self._count_end(self._finish_reason)

    def _count_end(self, reason: str) -> None:
        generation, seconds = self.generation, time.monotonic() - self.request.arrived_at
        waits = generation.queued_seconds, self._first_token_seconds, seconds
        outcome = Outcome(reason, self.completion_tokens, generation.cached_tokens, *waits)
        self.metrics.count_end(self.request, outcome)


@dataclass(slots=True)
class Usage:
    """So far. The samples of a prompt count it once."""

    prompt_tokens: int
    completion_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0


class Replies:
    """A call's replies: the `n` samples of each prompt in turn. One's failure fails the call.

    Entering it submits all of them or none, and leaving it frees them, finished or not.
    """

    def __init__(self, replies: Sequence[Reply]) -> None:
        self.all = replies
        self.request_id = replies[0].request.label
        self.sampling = replies[0].request.sampling
        self.usage = Usage(sum(len(reply.request.prompt) for reply in replies[:: self.sampling.n]))
        self.unfinished = len(replies)
        self.with_news: OrderedDict[int, None] = OrderedDict()  # Indices, in the order of their news.
        self._reader: asyncio.Future[None] | None = None  # Cheaper than an event.
        self.listener: Callable[[], None] | None = None  # Called when it is time for `take`.
        self._submitted = self._taken_in_a_row = 0

    def __enter__(self) -> "Replies":
        tie = VersionTie()
        try:
            for index, reply in enumerate(self.all):
                reply.submit(partial(self._hear, index), tie)
                self._submitted += 1
        except BaseException as error:
            self.__exit__(None, error, None)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.listener = None
        for reply in self.all[: self._submitted]:
            reply.release(error)
        for start in range(0, 0 if self.unfinished else len(self.all), self.sampling.n):
            samples = self.all[start : start + self.sampling.n]
            samples[0].metrics.count_samples([each.completion_tokens for each in samples])

    def take(self) -> tuple[int, Chunk] | None:
        """The next chunk that is ready, with the index of its reply."""
        samples, scores_prompt = self.sampling.n, self.sampling.prompt_logprobs is not None
        while self.with_news:
            index, _ = self.with_news.popitem(last=False)
            reply, first = self.all[index], self.all[index - index % samples]
            # Only a prompt's first sample scores it, so the others wait for that one.
            if not reply.has_news or (scores_prompt and reply is not first and not first.has_begun):
                continue
            had_begun, reasoned = reply.has_begun, reply.pipeline.reasoning_tokens
            chunk = reply.take_chunk()
            self.usage.completion_tokens += len(chunk.token_ids)
            self.usage.reasoning_tokens += reply.pipeline.reasoning_tokens - reasoned
            if not had_begun:
                chunk.prompt_logprobs = first.generation.prompt_logprobs
            if not had_begun and reply is first:
                self.usage.cached_tokens += reply.generation.cached_tokens
                self.with_news.update(dict.fromkeys(range(index + 1, index + samples)))
            if chunk.finish_reason:
                self.unfinished -= 1
            elif reply.has_news:
                self.with_news[index] = None
            return index, chunk
        return None

    def __aiter__(self) -> "Replies":
        return self

    async def __anext__(self) -> tuple[int, Chunk]:
        self._taken_in_a_row += 1
        if self._taken_in_a_row % _CHUNKS_IN_A_TURN == 0:
            await asyncio.sleep(0)
        while self.unfinished:
            if self.with_news and (taken := self.take()):
                return taken
            self._taken_in_a_row = 0
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        raise StopAsyncIteration

    async def wholes(self) -> list[Chunk]:
        joined = [JoinedChunks() for _ in self.all]
        async for index, chunk in self:
            joined[index].add(chunk)
        return [each.whole() for each in joined]

    def _hear(self, index: int) -> None:
        self.with_news[index] = None
        if self.listener:
            self.listener()
        elif self._reader and not self._reader.done():
            self._reader.set_result(None)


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
