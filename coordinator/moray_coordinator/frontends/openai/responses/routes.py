"""POST /v1/responses, and GET and DELETE of a stored response."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, Awaitable, Callable

from aiohttp import web

from moray_coordinator.chat.conversation import Message
from moray_coordinator.errors import ContextOverflow, InvalidRequest, RequestError
from moray_coordinator.frontends.http.body import COORDINATOR, takes
from moray_coordinator.frontends.http.writing import json_response, stream_events, to_json
from moray_coordinator.frontends.openai.choices import error_event
from moray_coordinator.frontends.openai.responses.events import ResponseBuilder
from moray_coordinator.frontends.openai.responses.history import conversation_of
from moray_coordinator.frontends.openai.responses.request import ResponseRequest
from moray_coordinator.frontends.openai.responses.store import ResponseStore, Stored
from moray_coordinator.frontends.openai.responses.tools import Toolbox
from moray_coordinator.frontends.openai.responses.truncation import shortened
from moray_coordinator.generation.reply import Replies

STORE = web.AppKey("responses", ResponseStore)

routes = web.RouteTableDef()

_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
    "response_format": "text.format",
}


@routes.post("/v1/responses")
@takes(ResponseRequest)
async def respond(call: web.Request, body: ResponseRequest) -> web.StreamResponse:
    """A chat turn in the Responses format."""
    store, toolbox = call.app[STORE], Toolbox(body.tools)
    response_id, stores = f"resp_{secrets.token_hex(16)}", body.store and store.capacity > 0
    body.request_id = body.request_id or call.headers.get("X-Request-Id") or response_id
    messages, replies = await _fit(call, body, toolbox, await conversation_of(body, store))
    heading = {
        "id": response_id,
        "object": "response",
        "created_at": int(time.time()),
        "model": call.app[COORDINATOR].model.name,
        "store": stores,
    }
    builder = ResponseBuilder(
        heading | body.repeated(), toolbox, "reasoning.encrypted_content" in body.include
    )

    async def keep() -> None:
        if stores:
            store.put(response_id, await asyncio.to_thread(Stored.of, builder.response(), messages))

    with replies:
        if body.stream:
            return await stream_events(call, _events(replies, builder, keep), error_event)
        builder.add((await replies.wholes())[0], replies.usage)
    await keep()
    return json_response(builder.response())


@routes.get("/v1/responses/{id}")
async def retrieve(call: web.Request) -> web.Response:
    """A stored response."""
    stored = call.app[STORE].get("id", call.match_info["id"])
    if call.query.get("stream") == "true":
        raise InvalidRequest("stream", "is not supported for a stored response")
    return web.Response(body=stored.response, content_type="application/json")


@routes.delete("/v1/responses/{id}")
async def delete(call: web.Request) -> web.Response:
    """Forgets a stored response."""
    call.app[STORE].delete("id", response_id := call.match_info["id"])
    return json_response({"id": response_id, "object": "response", "deleted": True})


async def _fit(
    call: web.Request, body: ResponseRequest, toolbox: Toolbox, messages: list[Message]
) -> tuple[list[Message], Replies]:
    """Also returns the messages that were kept."""
    choice, names = toolbox.choice(body.tool_choice), _NAMES | toolbox.own_names
    options = {} if body.max_output_tokens is None else {"max_tokens": body.max_output_tokens}
    shorter = shortened(messages) if body.truncation == "auto" else iter(())
    while True:
        chat = body.chat(messages=body.opening() + messages, tools=toolbox.functions, tool_choice=choice)
        try:
            return messages, await body.replies(call, [chat], body.constraint(), names, **options)
        except ContextOverflow:
            if not (messages := next(shorter, [])):
                raise


async def _events(
    replies: Replies, builder: ResponseBuilder, keep: Callable[[], Awaitable[None]]
) -> AsyncGenerator[str, None]:
    def news() -> str:
        return "".join(f"event: {each['type']}\ndata: {to_json(each)}\n\n" for each in builder.take_events())

    yield news()
    try:
        async for _, chunk in replies:
            builder.add(chunk, replies.usage)
            if chunk.finish_reason:
                await keep()  # Before the client hears of the end, and carries on from it.
            if text := news():
                yield text
    except RequestError as error:
        builder.fail(str(error))
        yield news()
        raise
