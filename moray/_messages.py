"""The client's plain Python types, and their translation to and from the protocol."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypedDict

import grpc

from moray_protos import inference_pb2 as pb

# Text to continue, token ids to continue, or chat messages in OpenAI's shape.
Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]

_CONSTRAINTS = ("json_schema", "json_object", "regex", "choice", "grammar")


class Sampling(TypedDict, total=False):
    """See `Sampling` and `Chat` in inference.proto. `None` leaves a value to the model's defaults."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool
    logprobs: int | None
    prompt_logprobs: int | None
    n: int | None
    min_tokens: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | None
    allowed_token_ids: Sequence[int] | None
    bad_words: Sequence[str] | None
    json_schema: Mapping[str, Any] | None
    json_object: bool
    regex: str | None
    choice: Sequence[str] | None
    grammar: str | None
    add_special_tokens: bool
    skip_special_tokens: bool
    include_stop_str_in_output: bool
    truncate_prompt_tokens: int | None
    # These need chat messages. Tools and the choice among them are in OpenAI's shape.
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool
    reasoning_effort: str | None
    thinking_token_budget: int | None
    chat_template_kwargs: Mapping[str, Any] | None
    add_generation_prompt: bool
    continue_final_message: bool
    cache_salt: str | None
    skip_prefix_cache: bool
    priority: int | None


class MorayError(Exception):
    """A call failed. `code` is the name of its gRPC status, such as "INVALID_ARGUMENT"."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


@dataclass(frozen=True, kw_only=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = 0
    reasoning_tokens: int = 0


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """In a stream, only a call's first piece has `id` and `name`, and its pieces' `arguments` are joined."""

    index: int
    id: str
    name: str
    arguments: str


@dataclass(frozen=True, kw_only=True)
class Completion:
    """A whole reply, or one chunk of a stream. Only the last chunk has a finish reason, usage and id."""

    text: str
    token_ids: list[int]
    logprobs: list[float]
    top_logprobs: list[dict[int, float]]
    finish_reason: str | None
    usage: Usage | None
    request_id: str | None
    stop_string: str | None = None
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    prompt_logprobs: list[float] = field(default_factory=list)  # For every prompt token but the first.
    prompt_top_logprobs: list[dict[int, float]] = field(default_factory=list)
    index: int = 0  # Which of the `n` replies this is.
    more_replies: list["Completion"] = field(default_factory=list)  # From `generate`: those after the first.


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """See `ModelInfo` in inference.proto."""

    model: str
    model_type: str
    vocab_size: int
    max_model_len: int
    max_num_seqs: int
    eos_token_ids: list[int]
    has_tokenizer: bool
    has_chat_template: bool
    default_sampling: dict[str, Any]
    tensor_parallel_size: int
    device: str
    engine: dict[str, str]
    version: str


@contextmanager
def moray_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise MorayError(error.code().name, error.details() or "") from None


def generate_request(prompt: Prompt, request_id: str | None, sampling: Sampling) -> pb.GenerateRequest:
    fields: dict[str, Any] = {name: value for name, value in sampling.items() if value is not None}
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    with _sending():
        options = {name: fields.pop(name) for name in pb.Chat.DESCRIPTOR.fields_by_name if name in fields}
        if fields.get("json_object") is False:
            del fields["json_object"]
        if len(given := [name for name in _CONSTRAINTS if name in fields]) > 1:
            raise ValueError(f"{given[0]} cannot go with {given[1]}")
        if "json_schema" in fields:
            fields["json_schema"] = json.dumps(fields["json_schema"])
        if "choice" in fields:
            fields["choice"] = {"choices": fields["choice"]}
        return pb.GenerateRequest(**_prompt_field(prompt, options), request_id=request_id, sampling=fields)


def tokenize_request(prompt: Prompt, add_special_tokens: bool) -> pb.TokenizeRequest:
    with _sending():
        return pb.TokenizeRequest(**_prompt_field(prompt, {}), add_special_tokens=add_special_tokens)


def detokenize_request(token_ids: Iterable[int], skip_special_tokens: bool) -> pb.DetokenizeRequest:
    with _sending():
        return pb.DetokenizeRequest(token_ids=token_ids, skip_special_tokens=skip_special_tokens)


def _prompt_field(prompt: Prompt, chat_options: dict[str, Any]) -> dict[str, Any]:
    items: list[Any] = [] if isinstance(prompt, str) else list(prompt)
    if items and isinstance(items[0], Mapping):
        return {"chat": _chat(items, chat_options)}
    if chat_options:
        raise ValueError(f"{next(iter(chat_options))} needs chat messages")
    return {"text": prompt} if isinstance(prompt, str) else {"tokens": {"ids": items}}


def _chat(messages: list[Mapping[str, Any]], options: dict[str, Any]) -> dict[str, Any]:
    chat: dict[str, Any] = options | {"messages": [], "tools": []}
    for message in messages:
        calls = [
            vars(call) if isinstance(call, ToolCall) else {"id": call.get("id"), **call["function"]}
            for call in message.get("tool_calls") or ()
        ]
        calls = [
            call | {"arguments": json.dumps(call["arguments"])}
            if isinstance(call.get("arguments"), dict)
            else call
            for call in calls
        ]  # As Hugging Face's templates have them.
        chat["messages"].append({**message, "tool_calls": calls})
    for function in (tool["function"] for tool in options.get("tools", ())):
        parameters = json.dumps(function.get("parameters", {}))
        chat["tools"].append(
            {"name": function["name"], "description": function.get("description"), "parameters": parameters}
        )
    if isinstance(chat.get("tool_choice"), Mapping):
        chat["tool_name"] = chat.pop("tool_choice")["function"]["name"]
    if "chat_template_kwargs" in chat:
        chat["chat_template_kwargs"] = json.dumps(chat["chat_template_kwargs"])
    return chat


@contextmanager
def _sending() -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
        raise MorayError("INVALID_ARGUMENT", f"the request cannot be sent: {error}") from None


def completion_from(response: pb.GenerateResponse) -> Completion:
    finish_reason = usage = None
    if response.finish_reason:
        finish_reason = pb.FinishReason.Name(response.finish_reason).removeprefix("FINISH_REASON_").lower()
        usage = Usage(**_fields_for(Usage, response.usage))
    return Completion(
        text=response.text,
        token_ids=list(response.token_ids),
        logprobs=list(response.logprobs),
        top_logprobs=list(map(_by_token, response.top_logprobs)),
        finish_reason=finish_reason,
        usage=usage,
        request_id=response.request_id or None,
        stop_string=response.stop_string or None,
        reasoning=response.reasoning,
        tool_calls=[ToolCall(**_fields_for(ToolCall, call)) for call in response.tool_calls],
        prompt_logprobs=list(response.prompt_logprobs),
        prompt_top_logprobs=list(map(_by_token, response.prompt_top_logprobs)),
        index=response.index,
        more_replies=list(map(completion_from, response.more_replies)),
    )


def _fields_for(kind: Any, message: Any) -> dict[str, Any]:
    return {name: getattr(message, name) for name in kind.__dataclass_fields__}


def _by_token(top: pb.TopLogprobs) -> dict[int, float]:
    return dict(zip(top.token_ids, top.logprobs, strict=True))


def model_info_from(info: pb.ModelInfo) -> ModelInfo:
    fields = _fields_for(ModelInfo, info)
    fields["eos_token_ids"] = list(info.eos_token_ids)
    fields["default_sampling"] = {field.name: value for field, value in info.default_sampling.ListFields()}
    fields["engine"] = dict(info.engine)
    return ModelInfo(**fields)
