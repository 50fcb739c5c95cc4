"""The one request type that every front end makes, and the one stream of chunks that it reads."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from moray_coordinator.chat.conversation import Chat
from moray_coordinator.chat.parser import Parser
from moray_coordinator.chat.parts import Parts
from moray_coordinator.text.grammar import Constraint

FinishReason = Literal["stop", "length", "tool_calls", "abort"]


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
    prompt_logprobs: int | None = None
    n: int | None = None
    min_tokens: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    constraint: Constraint | None = None
    add_special_tokens: bool = True
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    truncate_prompt_tokens: int | None = None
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
    prompt_logprobs: int | None = None
    n: int = 1
    min_tokens: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    grammar: str = ""
    make_parser: Callable[[], Parser | None] | None = None
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    arrived_at: float = field(default_factory=time.monotonic)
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

    parts: Parts = field(default_factory=Parts)
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None  # The stop string or token that ended the reply.
    prompt_logprobs: Sequence[TokenLogprobs] = ()  # On the first chunk: for every prompt token but the first.
