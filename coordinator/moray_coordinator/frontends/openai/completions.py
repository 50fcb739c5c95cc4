"""POST /v1/completions."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import tee
from typing import Any

from aiohttp import web
from pydantic import SkipValidation, model_validator

from moray_coordinator.chat.parts import Parts
from moray_coordinator.frontends.http.body import COORDINATOR, takes
from moray_coordinator.frontends.http.writing import Encoded, pieces_of, to_json
from moray_coordinator.frontends.openai.choices import Choices
from moray_coordinator.frontends.openai.fields import WithChoices
from moray_coordinator.frontends.openai.offsets import TextOffsets
from moray_coordinator.generation.reply import Replies
from moray_coordinator.generation.request import Chunk
from moray_worker.contract.request import Logprobs

routes = web.RouteTableDef()


class Completion(WithChoices):
    prompt: SkipValidation[str | list[int] | list[str] | list[list[int]]]
    echo: bool = False
    """Puts the prompt first, scored if logprobs is set. max_tokens may then be 0."""
    max_tokens: int | None = None
    """16 when absent, and no limit when null."""

    @model_validator(mode="wrap")
    @classmethod
    def _tell_absent_from_null(cls, given: dict[str, Any], validate: Any) -> Any:
        return validate({"max_tokens": 16} | given)

    @property
    def prompts(self) -> list[Any]:
        given = self.prompt
        return given if isinstance(given, list) and given and isinstance(given[0], str | list) else [given]

    @property
    def only_echoes(self) -> bool:
        return self.echo and self.max_tokens == 0


@routes.post("/v1/completions")
@takes(Completion)
async def complete(call: web.Request, body: Completion) -> web.StreamResponse:
    """Continues text or token ids, or a list of either."""
    coordinator, given = call.app[COORDINATOR], body.others
    replies = await body.replies(
        call,
        body.prompts,
        body.constraint(),
        max_tokens=1 if body.only_echoes else body.max_tokens,
        prompt_logprobs=given.get("prompt_logprobs", given.get("logprobs") if body.echo else None),
    )
    echoed = []
    for prompt, reply in zip(body.prompts, replies.all[:: replies.sampling.n], strict=True):
        if not body.echo or coordinator.model.tokenizer is None:
            echoed.append("")
        elif isinstance(prompt, str) and not replies.sampling.truncate_prompt_tokens:
            echoed.append(prompt)
        else:
            echoed.append(await coordinator.detokenize(reply.request.prompt, skip_special_tokens=False))
    return await _Completions(call, body, replies, echoed).answer()


class _Completions(Choices):
    _body: Completion
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, call: web.Request, body: Completion, replies: Replies, echoed: Sequence[str]) -> None:
        super().__init__(call, body, replies)
        self._echoed = echoed
        self._tokenizer = call.app[COORDINATOR].model.tokenizer
        self._offsets: dict[int, TextOffsets] = {}  # Of each choice that has begun.
        self._prompt_scores: dict[int, list[Iterator[str]]] = {}  # A copy for each sample of a prompt.

    def whole(self, index: int, chunk: Chunk) -> dict[str, Any]:
        prompt, sampling = self._replies.all[index].request.prompt, self._replies.sampling
        prompt_index, is_first = index // sampling.n, index not in self._offsets
        if is_first:
            self._offsets[index] = TextOffsets(self._tokenizer, sampling.skip_special_tokens)
        if self._body.only_echoes:
            chunk = replace(
                chunk, parts=Parts(), token_ids=[], logprobs=[], finish_reason="length", stop_reason=None
            )
        text, tokens = chunk.parts.text, chunk.token_ids
        entries: Sequence[Logprobs | None] = chunk.logprobs
        if echoes := is_first and self._body.echo:
            text, tokens = self._echoed[prompt_index] + text, [*prompt, *tokens]
            entries = [None, *chunk.prompt_logprobs, *entries]
        choice = {"index": index, "text": text, "logprobs": None} | self._ending(chunk)
        if sampling.logprobs is not None:
            offsets = self._offsets[index].of_prompt(prompt, self._echoed[prompt_index]) if echoes else []
            offsets += self._offsets[index].of_reply(chunk.token_ids)
            choice["logprobs"] = self._logprobs.for_completions(tokens, entries, offsets)
        if self._shows_ids:
            choice["token_ids"] = chunk.token_ids
        if self._shows_ids and is_first:
            choice["prompt_token_ids"] = iter(prompt)
        if "prompt_logprobs" in self._body.others and is_first:
            if prompt_index not in self._prompt_scores:
                pieces = pieces_of(self._logprobs.for_prompt(prompt, chunk.prompt_logprobs))
                self._prompt_scores[prompt_index] = list(tee(pieces, sampling.n))
            choice["prompt_logprobs"] = Encoded(self._prompt_scores[prompt_index].pop())
        return choice

    def piece(self, index: int, chunk: Chunk) -> str | dict[str, Any]:
        if index not in self._offsets and self._replies.sampling.prompt_logprobs is not None:
            return self.whole(index, chunk)
        if index not in self._offsets or chunk.finish_reason or chunk.logprobs or self._shows_ids:
            return to_json(self.whole(index, chunk))
        # A token without text still gets its event, since benchmarks time tokens by them.
        text = to_json(chunk.parts.text)
        return f'{{"index":{index},"text":{text},"logprobs":null,"finish_reason":null}}'
