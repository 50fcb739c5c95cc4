"""The one record of a request's progress and of everything that it holds."""

import time
from array import array
from typing import Any

from moray_worker.contract.request import Request
from moray_worker.scheduling.drafting.ngram import NgramIndex


class SequenceState:
    def __init__(self, request: Request, max_model_len: int) -> None:
        self.request = request
        self.id = request.id
        self.stops = frozenset(request.stop_token_ids)
        self.max_length = min(len(request.prompt) + request.max_tokens, max_model_len)
        self.tokens = array("i", request.prompt) + array("i", request.generated)  # Those that the host knows.
        self.in_flight = 0  # Tokens after those: planned for sampling, and not yet read back.
        self.planned = 0  # Tokens that the caches hold once every step in flight has run.
        self.unsure = 0  # Drafts in flight. Each that is accepted adds to `planned` and to `tokens`.
        self.ngrams: NgramIndex | None = None
        self.presumed = 0  # For timing: tokens that count as computed, whatever the caches hold.
        self.slot = 0  # 0 while it holds none.
        self.pages: list[int] = []
        self.snapshot_at = -1  # The prefix cache wants a snapshot when `planned` is this.
        self.was_started = False
        self.submitted_at = time.monotonic()
        self.adjusting: Any = None  # The state of its penalties and grammar, from its first draw on.
        self.grammar_error: str | None = None  # Set when its next draw will find no token allowed.
        self.logprobs = request.sampling.logprobs  # Read twice a step, and a pydantic field is slow.
        whole_logits = request.adjusts or request.sampling.has_large_top_k
        # As a plan's `Row` has them.
        self.draw = self.logprobs, whole_logits, request.sampling.has_top_p, request.sampling.is_greedy
        self.held = False  # It gets no row, since its next mask is not known yet.
        self.ended = False

    @property
    def has_output(self) -> bool:
        return len(self.tokens) > len(self.request.prompt)

    @property
    def scores_prompt(self) -> bool:
        return self.request.sampling.prompt_logprobs is not None and not self.has_output
