"""vLLM's shapes for a result."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from moray._client import Client
from moray._messages import Completion, Prompt, ToolCall, completion_from
from moray.offline.params import SamplingParams
from moray_protos.inference_pb2 import GenerateResponse


@dataclass
class Logprob:
    logprob: float
    rank: int | None  # From 1. None for a token that is not among the likeliest that were asked for.
    decoded_token: str | None


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None
    stop_reason: int | str | None
    reasoning: str  # In a chat, this and the calls are kept out of `text`.
    tool_calls: list[ToolCall]

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    finished: bool = True


class OutputReader:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._info = client.model_info()
        self._spell = functools.cache(lambda token: client.detokenize([token]))

    def read(self, prompt: Prompt, params: SamplingParams, response: GenerateResponse) -> RequestOutput:
        first, ids = completion_from(response), list(response.prompt_token_ids)
        text = prompt if isinstance(prompt, str) else None
        if text is None and isinstance(prompt[0], dict):
            text = self._client.detokenize(ids)
        scores = None
        if params.prompt_logprobs is not None:
            scores = [None, *self._scores(params, ids[1:], first.prompt_logprobs, first.prompt_top_logprobs)]
        outputs = [self._output(params, each) for each in (first, *first.more_replies)]
        return RequestOutput(response.request_id, text, ids, scores, outputs, response.usage.cached_tokens)

    def _output(self, params: SamplingParams, reply: Completion) -> CompletionOutput:
        is_scored = params.logprobs is not None
        scores = reply.token_ids, reply.logprobs, reply.top_logprobs
        stop_reason: int | str | None = reply.stop_string
        if not stop_reason and reply.finish_reason != "length":
            own_stops = set(params.stop_token_ids or ()).difference(self._info.eos_token_ids)
            stop_reason = next(iter(own_stops.intersection(reply.token_ids[-1:])), None)
        return CompletionOutput(
            index=reply.index,
            text=reply.text if params.detokenize else "",
            token_ids=reply.token_ids,
            cumulative_logprob=sum(reply.logprobs) if is_scored else None,
            logprobs=self._scores(params, *scores) if is_scored else None,
            finish_reason=reply.finish_reason,
            stop_reason=stop_reason,
            reasoning=reply.reasoning,
            tool_calls=reply.tool_calls,
        )

    def _scores(
        self,
        params: SamplingParams,
        tokens: Sequence[int],
        logprobs: Sequence[float],
        likeliest: Sequence[dict[int, float]],
    ) -> list[dict[int, Logprob]]:
        """Each position's own token comes first."""
        spells, positions = params.detokenize and self._info.has_tokenizer, []
        for token, logprob, top in zip(tokens, logprobs, likeliest or [{}] * len(tokens), strict=True):
            ranks = {each: rank for rank, each in enumerate(top, 1)}
            positions.append(
                {
                    each: Logprob(value, ranks.get(each), self._spell(each) if spells else None)
                    for each, value in ({token: logprob} | top).items()
                }
            )
        return positions
