"""The stream of chunks that every front end reads."""

from types import TracebackType

import structlog

from moray_coordinator.errors import RequestError
from moray_coordinator.replicas.pool import ReplicaPool
from moray_coordinator.requests import Chunk, FinishReason, ValidRequest
from moray_coordinator.text.pipeline import OutputPipeline

log = structlog.get_logger()


class Reply:
    """Entering it submits the request, and leaving it frees the request, finished or not.

    with coordinator.reply_to(request) as reply:
        async for chunk in reply: ...
    """

    def __init__(self, request: ValidRequest, pool: ReplicaPool, pipeline: OutputPipeline) -> None:
        self.request = request
        self.completion_tokens = 0
        self._pool = pool
        self._pipeline = pipeline
        self._finish_reason: FinishReason | None = None

    def __enter__(self) -> "Reply":
        self._generation = self._pool.submit(self.request)
        log.debug("request started", request_id=self.request.request_id, tokens=len(self.request.prompt))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._pool.release(self._generation)
        about = {"request_id": self.request.request_id, "tokens": self.completion_tokens}
        if isinstance(error, RequestError):
            log.warning("request failed", **about, cause=str(error))
        else:
            log.debug("request ended", **about, reason=self._finish_reason or "cancelled")

    @property
    def cached_tokens(self) -> int:
        """Prompt tokens that came from the prefix cache. Known from the first chunk on."""
        return self._generation.cached_tokens

    def __aiter__(self) -> "Reply":
        return self

    async def __anext__(self) -> Chunk:
        if self._finish_reason:
            raise StopAsyncIteration
        generation, read = self._generation, self.completion_tokens
        await generation.wait_for_news()
        while len(generation.tokens) == read and generation.ending is None:
            await generation.wait_for_news()

        tokens, ending = generation.tokens[read:].tolist(), generation.ending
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
        return chunk

    async def whole(self) -> Chunk:
        """The joined stream."""
        whole, texts = Chunk(), []
        async for chunk in self:
            texts.append(chunk.text)
            whole.token_ids += chunk.token_ids
            whole.logprobs += chunk.logprobs
        whole.text, whole.finish_reason = "".join(texts), self._finish_reason
        return whole
