"""POST /v1/chat/completions."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web

from moray_coordinator.chat.conversation import Chat, NamedTool
from moray_coordinator.chat.parts import Part
from moray_coordinator.errors import InvalidRequest
from moray_coordinator.frontends.openai import fields
from moray_coordinator.frontends.openai.choices import answer, ending
from moray_coordinator.frontends.openai.logprobs import LogprobWriter
from moray_coordinator.frontends.openai.wire import COORDINATOR, read_body, to_json
from moray_coordinator.generation.request import Chunk, Request, ValidRequest

routes = web.RouteTableDef()

# These have the same names in `Chat`.
_CHAT_FIELDS = (
    *("tools", "parallel_tool_calls", "reasoning_effort", "chat_template_kwargs"),
    *("add_generation_prompt", "continue_final_message"),
)


@routes.post("/v1/chat/completions")
async def complete(call: web.Request) -> web.StreamResponse:
    coordinator, body = call.app[COORDINATOR], await read_body(call)
    fields.check_model(body, coordinator.model)
    chat, streaming = take_chat(body), fields.take_streaming(body)
    for name in ("echo", "add_special_tokens"):
        if fields.take_switch(body, name):
            raise InvalidRequest(name, "is not supported in chat completions")
    shows_ids = fields.take_switch(body, "return_token_ids")
    shows_reasoning = fields.take_switch(body, "include_reasoning", default=True)
    writer = LogprobWriter(
        coordinator.model.tokenizer, fields.take_switch(body, "return_tokens_as_token_ids")
    )
    options = fields.take_sampling(body, call.headers.get("X-Request-Id"))
    names = {"logprobs": "top_logprobs"}
    if "max_completion_tokens" in body:
        options["max_tokens"], names["max_tokens"] = (
            body.pop("max_completion_tokens"),
            "max_completion_tokens",
        )
    if fields.take_switch(body, "logprobs"):
        options["logprobs"] = body.pop("top_logprobs", 0)
    elif body.pop("top_logprobs", 0):
        raise InvalidRequest("top_logprobs", "needs logprobs to be true")
    if streaming.on and "prompt_logprobs" in options:
        raise InvalidRequest("prompt_logprobs", "cannot go with stream in chat completions")
    fields.refuse_the_rest(body)
    with fields.errors_renamed(names):
        request = await coordinator.validate(Request(chat, **options))
    layout = _Layout(request, shows_ids, shows_reasoning, writer, coordinator.model.validator.eos_token_ids)
    return await answer(call, [request], layout, streaming)


def take_chat(body: fields.Body) -> Chat:
    choice = body.pop("tool_choice", "auto")
    if isinstance(choice, dict) and choice.get("type", "function") == "function":
        choice = NamedTool(fields.take_object(choice, "function").get("name", ""))
    return Chat(body.pop("messages", ()), tool_choice=choice, **fields.take(body, _CHAT_FIELDS))


@dataclass
class _Layout:
    request: ValidRequest
    shows_ids: bool
    shows_reasoning: bool
    writer: LogprobWriter
    eos_token_ids: Sequence[int]
    begun: set[int] = field(default_factory=set)

    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def whole(self, index: int, chunk: Chunk) -> dict[str, Any]:
        message: dict[str, Any] = {
            "role": "assistant",
            "content": None if chunk.parts.calls else "",
        } | self._parts(chunk)
        for call in message.get("tool_calls", ()):
            del call["index"]
        return self._choice(index, chunk) | {"message": message}

    def piece(self, index: int, chunk: Chunk) -> str | None:
        if index not in self.begun:
            self.begun.add(index)
            delta = {"role": "assistant", "content": ""} | self._parts(chunk)
        elif chunk.finish_reason or chunk.logprobs or self.shows_ids:
            delta = self._parts(chunk)
        elif not chunk.parts or (len(chunk.parts) == 1 and chunk.parts[0].kind == "text"):
            text = to_json(chunk.parts.text)
            return f'{{"index":{index},"delta":{{"content":{text}}},"finish_reason":null}}'
        elif delta := self._parts(chunk):
            return f'{{"index":{index},"delta":{to_json(delta)},"finish_reason":null}}'
        else:
            return None
        return to_json(self._choice(index, chunk) | {"delta": delta})

    def extras(self, chunks: Sequence[Chunk]) -> dict[str, Any]:
        extras: dict[str, Any] = {"prompt_token_ids": list(self.request.prompt)} if self.shows_ids else {}
        if self.request.prompt_logprobs is not None:
            extras["prompt_logprobs"] = self.writer.for_prompt(self.request.prompt, chunks[0].prompt_logprobs)
        return extras

    def _parts(self, chunk: Chunk) -> dict[str, Any]:
        parts = {
            "content": chunk.parts.text,
            "reasoning": self.shows_reasoning and chunk.parts.reasoning,
            "tool_calls": list(map(_call_object, chunk.parts.calls)),
        }
        return {name: value for name, value in parts.items() if value}

    def _choice(self, index: int, chunk: Chunk) -> dict[str, Any]:
        choice = {"index": index, "logprobs": None} | ending(chunk, self.eos_token_ids)
        if self.request.logprobs is not None:
            choice["logprobs"] = {"content": self.writer.for_chat(chunk.token_ids, chunk.logprobs)}
        if self.shows_ids:
            choice["token_ids"] = chunk.token_ids
        return choice


def _call_object(call: Part) -> dict[str, Any]:
    if not call.id:
        return {"index": call.index, "function": {"arguments": call.text}}
    function = {"name": call.name, "arguments": call.text}
    return {"index": call.index, "id": call.id, "type": "function", "function": function}
