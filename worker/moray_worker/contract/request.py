"""What goes into the scheduler, and what comes out."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from moray_worker.contract.sampling import Sampling

_GREEDY = Sampling()


@dataclass(frozen=True)
class Request:
    """One reply to make. `sampling` is what the client asked for, and the rest is what that came to."""

    id: int
    prompt: Sequence[int]
    max_tokens: int  # Includes `generated`.
    sampling: Sampling = _GREEDY
    stop_token_ids: Collection[int] = ()  # The model's own too.
    generated: Sequence[int] = ()  # Output so far, when the request resumes here.
    label: str = ""  # The request id in log lines.
    snapshot_positions: Sequence[int] = ()  # Lengths of prefixes that a later request is likely to share.
    barred: Sequence[Sequence[int]] = ()  # The output never completes one of these.
    grammar: str = ""  # For llguidance. It spans the whole output.
    matcher: Any = None  # Its place in that grammar, which the rank adds.

    @property
    def adjusts(self) -> bool:
        """Whether its logits are changed before each draw."""
        asked = self.sampling
        narrows = self.grammar or self.barred or asked.allowed_token_ids or asked.min_tokens
        return bool(narrows or asked.logit_bias or asked.penalises)


class Reason(Enum):
    """Named as in replica.proto."""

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
    top_tokens: Sequence[int]
    top_logprobs: Sequence[float]


class PromptLogprobs(NamedTuple):
    id: int
    position: int  # Of the token that the first entry describes.
    entries: list[Logprobs]


@dataclass
class Samples:
    """What the device drew in one step, in the order of the plan's sampling rows."""

    tokens: list[int]  # -1 where the logits were not finite, and REJECTED past a draft that was wrong.
    logprobs: dict[int, Logprobs] = field(default_factory=dict)  # By position in `tokens`.
    prompt_logprobs: Sequence[Logprobs] = ()  # In the order of the plan's scored tokens.


@dataclass
class Output:
    """What one step did for the requests. `tokens[i]` belongs to request `ids[i]`, which may have several."""

    ids: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    logprobs: dict[int, Logprobs] = field(default_factory=dict)  # By position in `tokens`.
    endings: list[Ending] = field(default_factory=list)
    prompt_logprobs: list[PromptLogprobs] = field(default_factory=list)
    queued_seconds: dict[int, float] = field(default_factory=dict)  # By id, for requests that began.
    step_tokens: int = 0
    cached_tokens: dict[int, int] = field(default_factory=dict)  # By id, for requests that began on a hit.
