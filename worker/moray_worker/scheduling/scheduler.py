"""Continuous batching: which tokens of which requests run in each step.

Requests run in order of arrival. A step takes the next token of every running sequence, and fills the
rest of its budget with prompt tokens. When pages run out the youngest sequence gives up what it holds,
and later starts again from its tokens so far, like a new request.

Steps are planned before the previous step's tokens are known, so a row can run one step past its stop
token; that step's token is dropped. A slot or page can be handed on while a step that uses it is still in
flight, because the device runs steps in order and the new owner's first step comes later.
"""

from collections import OrderedDict
from dataclasses import dataclass, field

import structlog

from moray_worker.scheduling.plan import LAST_SAMPLED, Plan, PlanBuilder, Row
from moray_worker.scheduling.pools import PAGE_TOKENS, Limits, Pool, pages_for
from moray_worker.scheduling.request import Ending, Logprobs, Output, Reason, Request, Samples
from moray_worker.scheduling.sequence import SequenceState
from moray_worker.settings import MAX_TOP_LOGPROBS

log = structlog.get_logger()


@dataclass(frozen=True)
class Step:
    plan: Plan
    sampling: list[SequenceState]  # The owner of each row that samples.


@dataclass
class _Draft:
    """A step while it is being planned."""

    budget: int
    builder: PlanBuilder = field(default_factory=PlanBuilder)
    decode: list[Row] = field(default_factory=list)
    prefill: list[Row] = field(default_factory=list)
    decode_sampling: list[SequenceState] = field(default_factory=list)
    prefill_sampling: list[SequenceState] = field(default_factory=list)


class Scheduler:
    def __init__(self, limits: Limits, vocab_size: int) -> None:
        assert pages_for(limits.max_model_len) <= limits.pages, "the longest sequence must fit alone"
        self.limits = limits
        self.slots = Pool(limits.slots)
        self.pages = Pool(limits.pages)
        self.running: dict[int, SequenceState] = {}  # Oldest first, as is `waiting`.
        self.waiting: OrderedDict[int, SequenceState] = OrderedDict()
        self.steps = 0
        self.preemptions = 0
        self._vocab_size = vocab_size

    def submit(self, request: Request) -> Ending | None:
        """Queues the request, or says why it ends at once."""
        if problem := self._problem_with(request):
            log.warning("request refused", request_id=request.label, cause=problem)
            return Ending(request.id, Reason.REFUSED, problem)
        sequence = SequenceState(request, self.limits.max_model_len)
        if request.generated and request.generated[-1] in sequence.stops:
            return Ending(request.id, Reason.STOP)
        if len(sequence.tokens) >= sequence.max_length:
            return Ending(request.id, Reason.LENGTH)
        self.waiting[request.id] = sequence
        return None

    def cancel(self, request_id: int) -> None:
        if sequence := self.running.get(request_id) or self.waiting.get(request_id):
            self._end(sequence)

    def cancel_all(self) -> None:
        for request_id in [*self.running, *self.waiting]:
            self.cancel(request_id)

    def plan(self) -> Step | None:
        """The next step, or None if nothing can run before the steps in flight are recorded."""
        draft = _Draft(self.limits.step_tokens)
        for sequence in list(self.running.values()):
            self._add_row(sequence, draft)
        while draft.budget and (newcomer := self._admit(draft.builder)):
            self._add_row(newcomer, draft)
        if not draft.decode and not draft.prefill:
            return None
        self.steps += 1
        plan = draft.builder.build(self.steps, draft.decode, draft.prefill, self.limits.graph_rows)
        return Step(plan, draft.decode_sampling + draft.prefill_sampling)

    def record(self, step: Step, samples: Samples) -> Output:
        """Takes a step's tokens. Steps must be recorded in the order in which they were planned."""
        output = Output()
        for row, (sequence, token) in enumerate(zip(step.sampling, samples.tokens, strict=True)):
            sequence.in_flight -= 1
            if sequence.ended:
                continue
            if token < 0:
                log.error("logits are not finite", request_id=sequence.request.label)
                output.endings.append(
                    Ending(sequence.id, Reason.FAILED, "the model's logits were not finite")
                )
                self._end(sequence)
                continue
            if (wanted := sequence.request.sampling.logprobs) is not None:
                own, tokens, values = samples.logprobs[row]
                output.logprobs[len(output.tokens)] = Logprobs(own, tokens[:wanted], values[:wanted])
            sequence.tokens.append(token)
            output.ids.append(sequence.id)
            output.tokens.append(token)
            stopped = token in sequence.stops
            if stopped or len(sequence.tokens) >= sequence.max_length:
                output.endings.append(Ending(sequence.id, Reason.STOP if stopped else Reason.LENGTH))
                self._end(sequence)
        return output

    def _problem_with(self, request: Request) -> str | None:
        # The coordinator validates first. These are the faults that would harm other requests.
        longest = self.limits.max_model_len - 1
        if request.id in self.running or request.id in self.waiting:
            return f"id {request.id} is in use"
        if not 0 < len(request.prompt) <= longest:
            return f"prompt has {len(request.prompt)} tokens, and must have 1 to {longest}"
        for name, tokens in (("prompt", request.prompt), ("generated", request.generated)):
            if tokens and not (min(tokens) >= 0 and max(tokens) < self._vocab_size):
                return f"{name} has a token id outside 0 to {self._vocab_size - 1}"
        if (request.sampling.logprobs or 0) > MAX_TOP_LOGPROBS:
            return f"logprobs must be at most {MAX_TOP_LOGPROBS}"
        return None

    def _admit(self, builder: PlanBuilder) -> SequenceState | None:
        sequence = next(iter(self.waiting.values()), None)
        # A preempted sequence first has to learn its last token, which its old slot held.
        if sequence is None or sequence.in_flight or not self.slots.free:
            return None
        # Leave each running sequence a page to grow into, or the newcomer would soon be preempted.
        pages = pages_for(len(sequence.tokens))
        if pages + len(self.running) > self.pages.free:
            return None
        self.running[sequence.id] = self.waiting.pop(sequence.id)
        (sequence.slot,) = self.slots.take(1)
        builder.admit(sequence.slot, sequence.request.sampling)
        self._take_pages(sequence, pages, builder)
        if sequence.request.synthetic:
            sequence.planned, builder.synthetic = len(sequence.tokens) - 1, True
        return sequence

    def _add_row(self, sequence: SequenceState, draft: _Draft) -> None:
        known, start = len(sequence.tokens), sequence.planned
        length = known + sequence.in_flight
        if not sequence.slot or not draft.budget or length >= sequence.max_length:
            return
        if start == len(sequence.pages) * PAGE_TOKENS and not self._grow(sequence, draft.builder):
            return
        token_ids = sequence.tokens[start : start + draft.budget] if start < known else [LAST_SAMPLED]
        count = len(token_ids)
        draft.budget -= count
        sequence.planned = start + count
        samples = start + count == length
        decodes = count == 1 and start > 0
        row = Row(sequence.slot, start, token_ids, samples, sequence.request.sampling.logprobs)
        (draft.decode if decodes else draft.prefill).append(row)
        if samples:
            sequence.in_flight += 1
            (draft.decode_sampling if decodes else draft.prefill_sampling).append(sequence)

    def _grow(self, sequence: SequenceState, builder: PlanBuilder) -> bool:
        """Finds the sequence one more page. False if it had to give way itself."""
        while not self.pages.free:
            # Rows are added oldest first, so the youngest is not in this step yet.
            youngest = next(reversed(self.running.values()))
            self._preempt(youngest)
            if youngest is sequence:
                return False
        self._take_pages(sequence, 1, builder)
        return True

    def _take_pages(self, sequence: SequenceState, count: int, builder: PlanBuilder) -> None:
        pages = self.pages.take(count)
        builder.map_pages(sequence.slot, len(sequence.pages), pages)
        sequence.pages += pages

    def _preempt(self, sequence: SequenceState) -> None:
        log.debug("request preempted", request_id=sequence.request.label, tokens=len(sequence.tokens))
        self.preemptions += 1
        self._release(sequence)
        self.waiting[sequence.id] = sequence
        self.waiting.move_to_end(sequence.id, last=False)

    def _end(self, sequence: SequenceState) -> None:
        sequence.ended = True
        self._release(sequence)

    def _release(self, sequence: SequenceState) -> None:
        """Every ending and preemption comes through here. Safe to call twice."""
        self.running.pop(sequence.id, None)
        self.waiting.pop(sequence.id, None)
        if sequence.slot:
            self.slots.give_back([sequence.slot])
        self.pages.give_back(sequence.pages)
        sequence.slot, sequence.pages, sequence.planned = 0, [], 0
