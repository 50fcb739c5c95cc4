"""What goes into the scheduler, and what comes out."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    logprobs: int | None = None  # None: no logprobs. N: the token's own, and the N likeliest tokens'.

    @property
    def truncates(self) -> bool:
        return self.temperature > 0 and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0)


@dataclass(frozen=True)
class Adjustments:
    """Changes to the logits before each draw."""

    logit_bias: Mapping[int, float] = field(default_factory=dict)
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    min_tokens: int = 0
    matcher: Any = None  # A compiled grammar of this request's own, which has read `generated`.


@dataclass(frozen=True)
class Request:
    id: int
    prompt: Sequence[int]
    max_tokens: int  # Includes `generated`.
    sampling: Sampling = Sampling()
    stop_token_ids: Collection[int] = ()
    generated: Sequence[int] = ()  # Output so far, when the request resumes here.
    label: str = ""  # The request id in log lines.
    adjustments: Adjustments | None = None
    prompt_logprobs: int | None = None  # As `Sampling.logprobs`, for every prompt token but the first.
    cache_salt: str = ""
    skip_prefix_cache: bool = False
    snapshot_positions: Sequence[int] = ()  # Lengths of prefixes that a later request is likely to share.


class Reason(Enum):
    STOP = "stop"
    LENGTH = "length"
    REFUSED = "refused"
    FAILED = "failed"


class Ending(NamedTuple):
    id: int
    reason: Reason
    message: str = ""


class Logprobs(NamedTuple):
    logprob: float
    top_tokens: list[int]
    top_logprobs: list[float]


class PromptLogprobs(NamedTuple):
    id: int
    position: int  # Of the token that the first entry describes.
    entries: list[Logprobs]


@dataclass
class Samples:
    """What the device drew in one step, in the order of the plan's sampling rows."""

    tokens: list[int]  # Negative where the logits were not finite.
    logprobs: dict[int, Logprobs] = field(default_factory=dict)  # By position in `tokens`.
    prompt_logprobs: Sequence[Logprobs] = ()  # In the order of the plan's scored tokens.


@dataclass
class Output:
    """What one step did for the requests. `tokens[i]` belongs to request `ids[i]`."""

    ids: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    logprobs: dict[int, Logprobs] = field(default_factory=dict)  # By position in `tokens`.
    endings: list[Ending] = field(default_factory=list)
    prompt_logprobs: list[PromptLogprobs] = field(default_factory=list)
    queued_seconds: dict[int, float] = field(default_factory=dict)  # By id, for requests that began.
    step_tokens: int = 0
    cached_tokens: dict[int, int] = field(default_factory=dict)  # By id, for requests that began on a hit.
