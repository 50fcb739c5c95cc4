"""Translates between `moray.v1` messages and the coordinator's own types."""

from collections.abc import Sequence
from typing import Any

from moray_coordinator.chat.conversation import MAX_CALLS, MAX_MESSAGES, MAX_TOOLS, Chat, NamedTool
from moray_coordinator.errors import InvalidRequest
from moray_coordinator.generation.reply import Reply
from moray_coordinator.generation.request import Chunk, Prompt, Request
from moray_coordinator.text.grammar import ANY_OBJECT, MAX_CONSTRAINT_BYTES, Constraint
from moray_coordinator.text.json_values import check_counts, parse_json
from moray_protos import inference_pb2 as pb
from moray_worker.contract.request import Logprobs
from moray_worker.contract.sampling import options_in

_FINISH_REASONS = {
    "stop": pb.FINISH_REASON_STOP,
    "length": pb.FINISH_REASON_LENGTH,
    "tool_calls": pb.FINISH_REASON_TOOL_CALLS,
}


def request_from(message: pb.GenerateRequest) -> Request:
    options, constraint = options_in(message.sampling), None
    if kind := message.sampling.WhichOneof("constraint"):
        constraint = constraint_from(kind, options.pop(kind))
    return Request([prompt_from(message)], options, constraint, message.request_id)


def constraint_from(kind: Any, value: Any) -> Constraint | None:
    match kind:
        case "json_schema":
            return Constraint(kind, parse_json(kind, value), kind)
        case "json_object":
            return Constraint("json_schema", ANY_OBJECT, kind) if value else None
        case "choice":
            return Constraint(kind, value.choices[:MAX_CONSTRAINT_BYTES], kind)
        case "regex" | "grammar":
            return Constraint(kind, value, kind)
    raise InvalidRequest(kind, "is not supported")


def prompt_from(message: Any) -> Prompt:
    match message.WhichOneof("prompt"):
        case "text":
            return message.text
        case "tokens":
            return message.tokens.ids
        case "chat":
            return _chat(message.chat)
    raise InvalidRequest("prompt", "is missing")


def _chat(chat: pb.Chat) -> Chat:
    fields = {field.name: value for field, value in chat.ListFields()}
    # Two bytes make an empty item, so no more are read than it takes to pass each limit.
    messages, tools = chat.messages[: MAX_MESSAGES + 1], chat.tools[: MAX_TOOLS + 1]
    if sum(len(message.tool_calls) for message in messages) > MAX_CALLS:
        raise InvalidRequest("messages", f"hold more than {MAX_CALLS} tool calls")
    fields["messages"] = list(map(_chat_message, messages))
    check_counts("tools", (tool.parameters for tool in tools))
    fields["tools"] = [_tool(index, tool) for index, tool in enumerate(tools)]
    if "tool_name" in fields:
        fields["tool_choice"] = NamedTool(fields.pop("tool_name"))
    if chat.chat_template_kwargs:
        fields["chat_template_kwargs"] = parse_json("chat_template_kwargs", chat.chat_template_kwargs)
    return Chat(**fields)


def _chat_message(message: pb.ChatMessage) -> dict[str, Any]:
    fields = {
        name: getattr(message, name) for name in ("role", "content", "reasoning", "tool_call_id", "name")
    }
    calls = [
        {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.tool_calls
    ]
    return fields | {"tool_calls": calls}


def _tool(index: int, tool: pb.Tool) -> dict[str, Any]:
    parameters = parse_json(f"tools[{index}].parameters", tool.parameters or "{}")
    return {"function": {"name": tool.name, "description": tool.description, "parameters": parameters}}


def response_from(index: int, chunk: Chunk, reply: Reply) -> pb.GenerateResponse:
    response = pb.GenerateResponse()  # Keyword arguments are slower.
    response.token_ids.extend(chunk.token_ids)
    if index:
        response.index = index
    for part in chunk.parts:
        if part.kind == "text":
            response.text += part.text
        elif part.kind == "reasoning":
            response.reasoning += part.text
        else:
            response.tool_calls.add(index=part.index, id=part.id, name=part.name, arguments=part.text)
    if chunk.logprobs:
        _add_logprobs(chunk.logprobs, response.logprobs, response.top_logprobs)
    if chunk.prompt_logprobs:
        _add_logprobs(chunk.prompt_logprobs, response.prompt_logprobs, response.prompt_top_logprobs)
    if chunk.finish_reason:
        response.finish_reason = _FINISH_REASONS[chunk.finish_reason]
        if isinstance(chunk.stop_reason, str):
            response.stop_string = chunk.stop_reason
        response.usage.prompt_tokens = len(reply.request.prompt)
        response.usage.completion_tokens = reply.completion_tokens
        response.usage.cached_tokens = reply.generation.cached_tokens
        response.usage.reasoning_tokens = reply.pipeline.reasoning_tokens
        response.request_id = reply.request.label
    return response


def _add_logprobs(entries: Sequence[Logprobs], own: Any, likeliest: Any) -> None:
    for entry in entries:
        own.append(entry.logprob)
        if entry.top_tokens:
            likeliest.add(token_ids=entry.top_tokens, logprobs=entry.top_logprobs)
