"""The client's plain Python types, and their translation to and from the protocol."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypedDict

import grpc

from moray_protos import inference_pb2 as pb

# Text to continue, token ids to continue, or chat messages with a "role" and a "content" each.
Prompt = str | Sequence[int] | Sequence[Mapping[str, str]]


class Sampling(TypedDict, total=False):
    """See `Sampling` in inference.proto. `None` leaves a value to the model's defaults."""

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
    cache_salt: str | None
    skip_prefix_cache: bool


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


@dataclass(frozen=True, kw_only=True)
class Completion:
    """A whole reply, or one chunk of a stream. Only the last chunk has the last three fields."""

    text: str
    token_ids: list[int]
    logprobs: list[float]
    top_logprobs: list[dict[int, float]]
    finish_reason: str | None
    usage: Usage | None
    request_id: str | None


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
    fields: dict[str, Any] = dict(sampling)
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    return _build(pb.GenerateRequest, **_prompt_field(prompt), request_id=request_id, sampling=fields)


def tokenize_request(prompt: Prompt, add_special_tokens: bool) -> pb.TokenizeRequest:
    return _build(pb.TokenizeRequest, **_prompt_field(prompt), add_special_tokens=add_special_tokens)


def detokenize_request(token_ids: Iterable[int], skip_special_tokens: bool) -> pb.DetokenizeRequest:
    return _build(pb.DetokenizeRequest, token_ids=token_ids, skip_special_tokens=skip_special_tokens)


def _prompt_field(prompt: Prompt) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"text": prompt}
    items: list[Any] = list(prompt)
    if items and isinstance(items[0], Mapping):
        return {"chat": {"messages": [dict(message) for message in items]}}
    return {"tokens": {"ids": items}}


def _build(message_type: Any, **fields: Any) -> Any:
    try:
        return message_type(**fields)
    except (TypeError, ValueError, OverflowError) as error:
        raise MorayError("INVALID_ARGUMENT", f"the request cannot be sent: {error}") from None


def completion_from(response: pb.GenerateResponse) -> Completion:
    finish_reason = usage = None
    if response.finish_reason:
        finish_reason = pb.FinishReason.Name(response.finish_reason).removeprefix("FINISH_REASON_").lower()
        usage = Usage(
            prompt_tokens=response.usage.prompt_tokens,
            completion_tokens=response.usage.completion_tokens,
            cached_tokens=response.usage.cached_tokens,
        )
    return Completion(
        text=response.text,
        token_ids=list(response.token_ids),
        logprobs=list(response.logprobs),
        top_logprobs=[dict(zip(top.token_ids, top.logprobs, strict=True)) for top in response.top_logprobs],
        finish_reason=finish_reason,
        usage=usage,
        request_id=response.request_id or None,
    )


def model_info_from(info: pb.ModelInfo) -> ModelInfo:
    fields = {name: getattr(info, name) for name in ModelInfo.__dataclass_fields__}
    fields["eos_token_ids"] = list(info.eos_token_ids)
    fields["default_sampling"] = {field.name: value for field, value in info.default_sampling.ListFields()}
    fields["engine"] = dict(info.engine)
    return ModelInfo(**fields)
