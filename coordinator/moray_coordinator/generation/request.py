"""What a front end hands in, and what it reads back."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from moray_coordinator.chat.conversation import Chat
from moray_coordinator.chat.parser import Parser, ThoughtEnd
from moray_coordinator.chat.parts import Parts
from moray_coordinator.replicas.generation import FinishReason
from moray_coordinator.text.grammar import Constraint
from moray_worker.contract import request as contract

Prompt = str | Sequence[int] | Chat


@dataclass(frozen=True)
class Request:
    """What a client asked for, unchecked."""

    prompts: Sequence[Prompt]
    options: Mapping[str, Any] = field(default_factory=dict)  # Of `Sampling`. The rest are the model's own.
    constraint: Constraint | None = None
    request_id: str | None = None


@dataclass(frozen=True)
class ValidRequest(contract.Request):
    """One reply for a replica to make, and how to read it. Only the validator makes one."""

    make_parser: Callable[[], Parser] | None = None
    thought_end: ThoughtEnd | None = None
    arrived_at: float = field(default_factory=time.monotonic)


@dataclass(slots=True)
class Chunk:
    """What is new in a reply. The last chunk, and only it, has a finish reason."""

    parts: Parts = field(default_factory=Parts)
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[contract.Logprobs] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None  # The stop string or token that ended the reply.
    prompt_logprobs: Sequence[contract.Logprobs] = ()  # On the first chunk: of all its tokens but the first.
