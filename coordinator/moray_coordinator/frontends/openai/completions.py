"""POST /v1/completions."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from aiohttp import web

from moray_coordinator.chat.parts import Parts
from moray_coordinator.errors import InvalidRequest
from moray_coordinator.frontends.openai import fields
from moray_coordinator.frontends.openai.choices import answer, ending
from moray_coordinator.frontends.openai.logprobs import LogprobWriter
from moray_coordinator.frontends.openai.wire import COORDINATOR, read_body, to_json
from moray_coordinator.generation.request import Chunk, Request, TokenLogprobs, ValidRequest

MAX_CHOICES = 4096
DEFAULT_MAX_TOKENS = 16

routes = web.RouteTableDef()


@routes.post("/v1/completions")
async def complete(call: web.Request) -> web.StreamResponse:
    coordinator = call.app[COORDINATOR]
    body = await read_body(call, keep_null=("max_tokens",))  # As in vLLM, that null asks for no limit.
    fields.check_model(body, coordinator.model)
    prompts, streaming = _prompts(body.pop("prompt", None)), fields.take_streaming(body)
    echoes = fields.take_switch(body, "echo")
    shows_ids = fields.take_switch(body, "return_token_ids")
    writer = LogprobWriter(
        coordinator.model.tokenizer, fields.take_switch(body, "return_tokens_as_token_ids")
    )
    options = fields.take_sampling(body, call.headers.get("X-Request-Id"))
    options |= fields.take(body, ("logprobs", "add_special_tokens"))
    fields.refuse_the_rest(body)

    shows_prompt_logprobs = "prompt_logprobs" in options
    if echoes and "logprobs" in options:
        options.setdefault("prompt_logprobs", options["logprobs"])
    options.setdefault("max_tokens", DEFAULT_MAX_TOKENS)
    only_echoes = echoes and type(options.get("max_tokens")) is int and options["max_tokens"] == 0
    if only_echoes:
        options["max_tokens"] = 1

    requests: list[ValidRequest] = []
    echoed = []
    for prompt in prompts:
        request = await coordinator.validate(Request(prompt, **options))
        if len(prompts) * request.n > MAX_CHOICES:
            raise InvalidRequest("prompt", f"and n ask for more than {MAX_CHOICES} choices")
        requests.append(request)
        if not echoes or coordinator.model.tokenizer is None:
            echoed.append("")
        elif isinstance(prompt, str) and "truncate_prompt_tokens" not in options:
            echoed.append(prompt)
        else:
            echoed.append(await coordinator.detokenize(request.prompt, skip_special_tokens=False))
    layout = _Layout(
        requests,
        echoed if echoes else None,
        only_echoes,
        shows_ids,
        shows_prompt_logprobs,
        writer,
        coordinator.model.validator.eos_token_ids,
    )
    return await answer(call, requests, layout, streaming)


def _prompts(given: Any) -> list[Any]:
    """One text or list of token ids, or a list of either."""
    if given is None:
        raise InvalidRequest("prompt", "is missing")
    if not isinstance(given, list) or not given or not isinstance(given[0], str | list):
        return [given]
    if len(given) > MAX_CHOICES:
        raise InvalidRequest("prompt", f"has {len(given)} prompts, and the limit is {MAX_CHOICES}")
    return given


@dataclass
class _Layout:
    requests: Sequence[ValidRequest]
    echoed: Sequence[str] | None
    only_echoes: bool
    shows_ids: bool
    shows_prompt_logprobs: bool
    writer: LogprobWriter
    eos_token_ids: Sequence[int]
    offsets: dict[int, int] = field(default_factory=dict)  # Of each choice that has begun.

    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def whole(self, index: int, chunk: Chunk) -> dict[str, Any]:
        prompt_index = index // self.requests[0].n
        request, is_first = self.requests[prompt_index], index not in self.offsets
        offset = self.offsets.setdefault(index, 0)
        if self.only_echoes:
            chunk = replace(
                chunk, parts=Parts(), token_ids=[], logprobs=[], finish_reason="length", stop_reason=None
            )
        text, tokens = chunk.parts.text, chunk.token_ids
        entries: Sequence[TokenLogprobs | None] = chunk.logprobs
        if is_first and self.echoed:
            text, tokens = self.echoed[prompt_index] + text, [*request.prompt, *tokens]
            entries = [None, *chunk.prompt_logprobs, *entries]
        choice = {"index": index, "text": text, "logprobs": None} | ending(chunk, self.eos_token_ids)
        if request.logprobs is not None:
            choice["logprobs"], self.offsets[index] = self.writer.for_completions(tokens, entries, offset)
        if self.shows_ids:
            choice["token_ids"] = chunk.token_ids
        if self.shows_ids and is_first:
            choice["prompt_token_ids"] = list(request.prompt)
        if self.shows_prompt_logprobs and is_first:
            choice["prompt_logprobs"] = self.writer.for_prompt(request.prompt, chunk.prompt_logprobs)
        return choice

    def piece(self, index: int, chunk: Chunk) -> str | None:
        if index not in self.offsets or chunk.finish_reason or chunk.logprobs or self.shows_ids:
            return to_json(self.whole(index, chunk))
        # A token without text still gets its event, since benchmarks time tokens by them.
        text = to_json(chunk.parts.text)
        return f'{{"index":{index},"text":{text},"logprobs":null,"finish_reason":null}}'

    def extras(self, chunks: Sequence[Chunk]) -> dict[str, Any]:
        return {}
