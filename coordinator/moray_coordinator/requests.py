"""The one request type that every front end makes, and the one stream of chunks that it reads."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Chat:
    messages: Sequence[dict[str, Any]]


Prompt = str | Sequence[int] | Chat


@dataclass(frozen=True)
class Request:
    """What a client asked for, unchecked. `None` leaves a value to the model's defaults."""

    prompt: Prompt
    request_id: str | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    cache_salt: str | None = None
    skip_prefix_cache: bool = False


@dataclass(frozen=True)
class ValidRequest:
    """A request that the engine can run, with nothing left to a default. Only the validator makes one."""

    request_id: str
    prompt: Sequence[int]
    max_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int
    stop: tuple[str, ...]
    stop_token_ids: frozenset[int]
    logprobs: int | None
    cache_salt: str = ""
    skip_prefix_cache: bool = False
    snapshot_positions: tuple[int, ...] = ()


class TokenLogprobs(NamedTuple):
    logprob: float
    top_token_ids: list[int]
    top_logprobs: list[float]


@dataclass(slots=True)
class Chunk:
    """What is new in a reply. The last chunk, and only it, has a finish reason."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    finish_reason: FinishReason | None = None
