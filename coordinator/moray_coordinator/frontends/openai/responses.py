"""POST /v1/responses. Nothing is stored, so each call carries its whole conversation."""

import time
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import web

from moray_coordinator.chat.conversation import joined_text
from moray_coordinator.errors import InvalidRequest, RequestError
from moray_coordinator.frontends.openai import fields
from moray_coordinator.frontends.openai.chat import take_chat
from moray_coordinator.frontends.openai.response_events import ResponseBuilder
from moray_coordinator.frontends.openai.wire import (
    COORDINATOR,
    json_response,
    read_body,
    stream_events,
    to_json,
)
from moray_coordinator.generation.reply import Reply
from moray_coordinator.generation.request import Request
from moray_coordinator.metrics import Metrics

routes = web.RouteTableDef()

_REPEATED_FIELDS = (
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning", "temperature"),
    *("text", "tool_choice", "tools", "top_p"),
)
_NAMES = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text.format"}


@routes.post("/v1/responses")
async def respond(call: web.Request) -> web.StreamResponse:
    coordinator, body = call.app[COORDINATOR], await read_body(call)
    fields.check_model(body, coordinator.model)
    repeated = {name: body[name] for name in _REPEATED_FIELDS if name in body}
    streams = fields.take_streaming(body).on
    with fields.errors_renamed(_NAMES):
        _recast_as_chat(body)
        chat, options = take_chat(body), fields.take_sampling(body, call.headers.get("X-Request-Id"))
        fields.refuse_the_rest(body)
        request = await coordinator.validate(Request(chat, **options))
    heading = {
        "id": f"resp_{request.request_id}",
        "object": "response",
        "created_at": int(time.time()),
        "model": coordinator.model.name,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "store": False,
    }
    builder = ResponseBuilder(heading | repeated)
    with coordinator.reply_to(request) as reply:
        if streams:
            return await stream_events(call, _events(reply, builder, coordinator.metrics))
        builder.add(await reply.whole(), reply)
    return json_response(builder.response())


async def _events(reply: Reply, builder: ResponseBuilder, metrics: Metrics) -> AsyncIterator[str]:
    def news() -> str:
        return "".join(f"event: {each['type']}\ndata: {to_json(each)}\n\n" for each in builder.take_events())

    yield news()
    try:
        async for chunk in reply:
            builder.add(chunk, reply)
            if text := news():
                yield text
    except RequestError as error:
        builder.fail(str(error))
        yield news()
        raise


def _recast_as_chat(body: fields.Body) -> None:
    include = body.pop("include", [])
    if not isinstance(include, list) or any(each != "reasoning.encrypted_content" for each in include):
        raise InvalidRequest("include", "is not supported")
    text = fields.take_object(body, "text")
    asked = {"top_logprobs": 0, "n": 1, "prompt": None, "prompt_logprobs": None}
    for name, nothing in asked.items():
        if body.pop(name, nothing) != nothing:
            raise InvalidRequest(name, "is not supported in responses")
    if "verbosity" in text:
        body["verbosity"] = text["verbosity"]
    if layout := fields.take_object(text, "format"):
        body["response_format"] = {"type": layout.get("type"), "json_schema": layout}
    if "max_output_tokens" in body:
        body["max_tokens"] = body.pop("max_output_tokens")
    if effort := fields.take_object(body, "reasoning").get("effort"):
        body["reasoning_effort"] = effort
    if isinstance(body.get("tools"), list):
        body["tools"] = list(map(_nested_function, body["tools"]))
    if "tool_choice" in body:
        body["tool_choice"] = _nested_function(body["tool_choice"])
    instructions = [{"role": "system", "content": body.pop("instructions")}] if "instructions" in body else []
    body["messages"] = instructions + _messages(body.pop("input", None))


def _nested_function(given: Any) -> Any:
    return {"type": given.get("type"), "function": given} if isinstance(given, dict) else given


def _messages(items: Any) -> list[dict[str, Any]]:
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    if not isinstance(items, list) or not items or not all(isinstance(item, dict) for item in items):
        raise InvalidRequest("input", "must be text, or a list of one or more items")
    messages: list[dict[str, Any]] = []

    def assistants_turn(*, without: tuple[str, ...] = ()) -> dict[str, Any]:
        """Reasoning, text and calls are separate items here, and one message in a chat."""
        if not messages or messages[-1]["role"] != "assistant" or any(key in messages[-1] for key in without):
            messages.append({"role": "assistant"})
        return messages[-1]

    for index, item in enumerate(items):
        match item.get("type") or "message":
            case "message" if item.get("role") == "assistant":
                assistants_turn(without=("content",))["content"] = item.get("content")
            case "message":
                messages.append({"role": item.get("role"), "content": item.get("content")})
            case "reasoning":
                reasoning = joined_text(
                    f"input[{index}].content", item.get("content") or [], "reasoning_text"
                )
                assistants_turn(without=("reasoning", "content", "tool_calls"))["reasoning"] = reasoning
            case "function_call":
                call = {"id": item.get("call_id"), "function": item}
                assistants_turn().setdefault("tool_calls", []).append(call)
            case "function_call_output":
                messages.append(
                    {"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")}
                )
            case _:
                raise InvalidRequest(f"input[{index}].type", "is not supported")
    return messages
