"""POST /v1/responses. Nothing is stored, so each call carries its whole conversation."""

import time
from collections.abc import AsyncGenerator
from typing import Any

from aiohttp import web
from pydantic import SkipValidation

from moray_coordinator.chat.conversation import joined_text
from moray_coordinator.errors import InvalidRequest, RequestError, checked
from moray_coordinator.frontends.http.body import COORDINATOR, Object, takes
from moray_coordinator.frontends.http.options import Generating
from moray_coordinator.frontends.http.writing import json_response, stream_events, to_json
from moray_coordinator.frontends.openai.choices import error_event
from moray_coordinator.frontends.openai.fields import ChatFields, Constrained
from moray_coordinator.frontends.openai.response_events import ResponseBuilder
from moray_coordinator.generation.reply import Replies

routes = web.RouteTableDef()

_REPEATED_FIELDS = (
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning", "temperature"),
    *("text", "tool_choice", "tools", "top_p"),
)
_NAMES = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text.format"}


class ResponseRequest(Generating):
    input: SkipValidation[str | list[dict[str, Any]]]


class _AsChat(Constrained, ChatFields):
    stream_options: Object | None = None


@routes.post("/v1/responses")
@takes(ResponseRequest)
async def respond(call: web.Request, given: ResponseRequest) -> web.StreamResponse:
    """A chat turn in the Responses format."""
    coordinator, fields = call.app[COORDINATOR], dict(given)
    repeated = {name: fields[name] for name in _REPEATED_FIELDS if name in fields}
    _recast_as_chat(fields)
    body = checked(_AsChat, fields)
    replies = await body.replies(call, [body.chat()], body.constraint(), _NAMES)
    heading = {
        "id": f"resp_{replies.request_id}",
        "object": "response",
        "created_at": int(time.time()),
        "model": coordinator.model.name,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "store": False,
    }
    builder = ResponseBuilder(heading | repeated)
    with replies:
        if body.stream:
            return await stream_events(call, _events(replies, builder), error_event)
        builder.add((await replies.wholes())[0], replies.usage)
    return json_response(builder.response())


async def _events(replies: Replies, builder: ResponseBuilder) -> AsyncGenerator[str, None]:
    def news() -> str:
        return "".join(f"event: {each['type']}\ndata: {to_json(each)}\n\n" for each in builder.take_events())

    yield news()
    try:
        async for _, chunk in replies:
            builder.add(chunk, replies.usage)
            if text := news():
                yield text
    except RequestError as error:
        builder.fail(str(error))
        yield news()
        raise


def _recast_as_chat(body: dict[str, Any]) -> None:
    include = body.pop("include", [])
    if not isinstance(include, list) or any(each != "reasoning.encrypted_content" for each in include):
        raise InvalidRequest("include", "is not supported")
    text = _take_object(body, "text")
    asked = {
        "top_logprobs": 0,
        "logprobs": None,
        "best_of": 1,
        "n": 1,
        "prompt": None,
        "prompt_logprobs": None,
    }
    for name, nothing in asked.items():
        if body.pop(name, nothing) != nothing:
            raise InvalidRequest(name, "is not supported in responses")
    if "verbosity" in text:
        body["verbosity"] = text["verbosity"]
    if layout := _take_object(text, "format"):
        body["response_format"] = {"type": layout.get("type"), "json_schema": layout}
    if "max_output_tokens" in body:
        body["max_tokens"] = body.pop("max_output_tokens")
    if effort := _take_object(body, "reasoning").get("effort"):
        body["reasoning_effort"] = effort
    if isinstance(body.get("tools"), list):
        body["tools"] = list(map(_nested_function, body["tools"]))
    if "tool_choice" in body:
        body["tool_choice"] = _nested_function(body["tool_choice"])
    instructions = [{"role": "system", "content": body.pop("instructions")}] if "instructions" in body else []
    body["messages"] = instructions + _messages(body.pop("input", None))


def _take_object(body: dict[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(value := body.pop(name, {}), dict):
        raise InvalidRequest(name, "must be an object")
    return {key: item for key, item in value.items() if item is not None}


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
