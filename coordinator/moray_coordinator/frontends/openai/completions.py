"""POST /v1/completions."""

from collections.abc import AsyncIterator, Callable
from typing import Any

from aiohttp import web

from moray_coordinator.frontends.openai.wire import (
    COORDINATOR,
    DONE,
    event,
    json_response,
    read_body,
    stream_events,
)
from moray_coordinator.requests import Prompt, Request

routes = web.RouteTableDef()
_FIELDS = ("max_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop", "ignore_eos")


@routes.post("/v1/completions")
async def complete(call: web.Request) -> web.StreamResponse:
    body = await read_body(call)
    return await answer(call, body, body.get("prompt", ""), "text_completion", lambda text: {"text": text})


async def answer(
    call: web.Request, body: dict[str, Any], prompt: Prompt, kind: str, shape: Callable[[str], Any]
) -> web.StreamResponse:
    coordinator = call.app[COORDINATOR]
    request = await coordinator.validate(Request(prompt, **{k: body[k] for k in _FIELDS if k in body}))

    def wrap(chunk: Any) -> Any:
        choice = {"index": 0, **shape(chunk.text), "finish_reason": chunk.finish_reason}
        return {
            "id": request.request_id,
            "object": kind,
            "model": coordinator.model.name,
            "choices": [choice],
        }

    async def events() -> AsyncIterator[str]:
        async for chunk in reply:
            yield event(wrap(chunk))
        yield DONE

    with coordinator.reply_to(request) as reply:
        if body.get("stream"):
            return await stream_events(call, events())
        return json_response(wrap(await reply.whole()))
