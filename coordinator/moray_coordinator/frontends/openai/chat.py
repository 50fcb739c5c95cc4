"""POST /v1/chat/completions."""

from collections.abc import Sequence
from typing import Any

from aiohttp import web

from moray_coordinator.chat.parts import Part
from moray_coordinator.errors import InvalidRequest
from moray_coordinator.frontends.http.body import takes
from moray_coordinator.frontends.http.writing import to_json
from moray_coordinator.frontends.openai.choices import Choices
from moray_coordinator.frontends.openai.fields import ChatFields, WithChoices
from moray_coordinator.generation.reply import Replies
from moray_coordinator.generation.request import Chunk

routes = web.RouteTableDef()


class ChatCompletion(WithChoices, ChatFields):
    max_completion_tokens: int | None = None
    """The same as max_tokens."""
    logprobs: bool = False
    top_logprobs: int = 0
    """With logprobs, how many of the likeliest tokens come with each."""
    include_reasoning: bool = True


@routes.post("/v1/chat/completions")
@takes(ChatCompletion)
async def complete(call: web.Request, body: ChatCompletion) -> web.StreamResponse:
    """A chat turn, with reasoning, tool calls and structured output."""
    for name in ("echo", "add_special_tokens"):
        if body.others.pop(name, False):
            raise InvalidRequest(name, "is not supported in chat completions")
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequest("top_logprobs", "needs logprobs to be true")
    if body.stream and "prompt_logprobs" in body.others:
        raise InvalidRequest("prompt_logprobs", "cannot go with stream in chat completions")
    options, names = {"logprobs": body.top_logprobs if body.logprobs else None}, {"logprobs": "top_logprobs"}
    if body.max_completion_tokens is not None:
        options["max_tokens"], names["max_tokens"] = body.max_completion_tokens, "max_completion_tokens"
    replies = await body.replies(call, [body.chat()], body.constraint(), names, **options)
    return await _ChatCompletions(call, body, replies).answer()


class _ChatCompletions(Choices):
    _body: ChatCompletion
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, call: web.Request, body: ChatCompletion, replies: Replies) -> None:
        super().__init__(call, body, replies)
        self._begun: set[int] = set()

    def whole(self, index: int, chunk: Chunk) -> dict[str, Any]:
        message: dict[str, Any] = {
            "role": "assistant",
            "content": None if chunk.parts.calls else "",
        } | self._parts(chunk)
        for call in message.get("tool_calls", ()):
            del call["index"]
        return self._choice(index, chunk) | {"message": message}

    def piece(self, index: int, chunk: Chunk) -> str | None:
        if index not in self._begun:
            self._begun.add(index)
            delta = {"role": "assistant", "content": ""} | self._parts(chunk)
        elif chunk.finish_reason or chunk.logprobs or self._shows_ids:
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
        prompt = self._replies.all[0].request.prompt
        extras: dict[str, Any] = {"prompt_token_ids": iter(prompt)} if self._shows_ids else {}
        if self._replies.sampling.prompt_logprobs is not None:
            extras["prompt_logprobs"] = self._logprobs.for_prompt(prompt, chunks[0].prompt_logprobs)
        return extras

    def _parts(self, chunk: Chunk) -> dict[str, Any]:
        parts = {
            "content": chunk.parts.text,
            "reasoning": self._body.include_reasoning and chunk.parts.reasoning,
            "tool_calls": list(map(_call_object, chunk.parts.calls)),
        }
        return {name: value for name, value in parts.items() if value}

    def _choice(self, index: int, chunk: Chunk) -> dict[str, Any]:
        choice = {"index": index, "logprobs": None} | self._ending(chunk)
        if self._body.logprobs:
            choice["logprobs"] = {"content": self._logprobs.for_chat(chunk.token_ids, chunk.logprobs)}
        if self._shows_ids:
            choice["token_ids"] = chunk.token_ids
        return choice


def _call_object(call: Part) -> dict[str, Any]:
    if not call.id:
        return {"index": call.index, "function": {"arguments": call.text}}
    function = {"name": call.name, "arguments": call.text}
    return {"index": call.index, "id": call.id, "type": "function", "function": function}
