"""What completions and chat completions share: a list of choices, streamed or whole, and their usage."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any, Protocol

from aiohttp import web

from moray_coordinator.frontends.openai.fields import Streaming
from moray_coordinator.frontends.openai.wire import COORDINATOR, DONE, json_response, stream_events, to_json
from moray_coordinator.generation.replies import Replies, Usage
from moray_coordinator.generation.request import Chunk, ValidRequest

_INLINE_LOGPROBS = 256


class Layout(Protocol):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def whole(self, index: int, chunk: Chunk) -> dict[str, Any]:
        """One choice of an unstreamed reply."""

    def piece(self, index: int, chunk: Chunk) -> str | None:
        """One choice of an event, as JSON. None if the chunk has nothing to show."""

    def extras(self, chunks: Sequence[Chunk]) -> dict[str, Any]:
        """Fields of an unstreamed reply, beside its choices."""


async def answer(
    call: web.Request, requests: Sequence[ValidRequest], layout: Layout, streaming: Streaming
) -> web.StreamResponse:
    coordinator = call.app[COORDINATOR]
    heading = {
        "id": f"{layout.id_prefix}-{requests[0].request_id}",
        "object": layout.chunk_object if streaming.on else layout.whole_object,
        "created": int(time.time()),
        "model": coordinator.model.name,
    }
    with coordinator.replies_to(*requests) as replies:
        if streaming.on:
            return await stream_events(call, _events(replies, heading, layout, streaming))
        chunks = await replies.wholes()
    closing = {"usage": usage_object(replies.usage())}

    def whole() -> dict[str, Any]:
        choices = [layout.whole(index, chunk) for index, chunk in enumerate(chunks)]
        return heading | {"choices": choices} | closing | layout.extras(chunks)

    # Many logprobs take long enough to lay out that other streams would pause.
    if sum(len(chunk.logprobs) + len(chunk.prompt_logprobs) for chunk in chunks) > _INLINE_LOGPROBS:
        return await asyncio.to_thread(lambda: json_response(whole(), in_pieces=True))
    return json_response(whole())


async def _events(
    replies: Replies, heading: dict[str, Any], layout: Layout, streaming: Streaming
) -> AsyncIterator[str]:
    # Events are spliced from text, since encoding a whole object for each costs several times as much.
    opening = f'data: {to_json(heading)[:-1]},"choices":['
    async for index, chunk in replies.chunks():
        if len(chunk.prompt_logprobs) > _INLINE_LOGPROBS:
            choice = await asyncio.to_thread(layout.piece, index, chunk)
        else:
            choice = layout.piece(index, chunk)
        if choice and streaming.running_usage:
            yield f'{opening}{choice}],"usage":{to_json(usage_object(replies.usage()))}}}\n\n'
        elif choice:
            yield f"{opening}{choice}]}}\n\n"
    if streaming.final_usage:
        yield f'{opening}],"usage":{to_json(usage_object(replies.usage()))}}}\n\n'
    yield DONE


def usage_object(usage: Usage) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def ending(chunk: Chunk, eos_token_ids: Sequence[int]) -> dict[str, Any]:
    """As in vLLM, the model's own end token is no stop reason."""
    stop_reason = None if chunk.stop_reason in eos_token_ids else chunk.stop_reason
    return {"finish_reason": chunk.finish_reason, "stop_reason": stop_reason}
