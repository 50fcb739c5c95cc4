"""Continuous batching: which tokens of which requests run in each step.

Requests run in order of priority, and then of arrival. A step takes the next token of every running
sequence, and fills the rest of its budget with prompt tokens. When pages run out the youngest sequence
gives up what it holds, and later starts again from its tokens so far, like a new request. Either kind
starts from the longest prefix that the prefix cache has, and the cache gives up its memory before any
sequence has to.

Steps are planned before the previous step's tokens are known, so a row can run one step past its stop
token; that step's token is dropped. A slot or page can be handed on while a step that uses it is still in
flight, because the device runs steps in order and the new owner's first step comes later.

A step of nothing but decode rows may carry drafts. Until it is recorded, its rows count as having kept none.
A slot can go on from there whatever it kept, so a snapshot needs to know no more.
"""

import time
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice, takewhile

import numpy as np
import structlog

from moray_worker.contract.request import Ending, Logprobs, Output, PromptLogprobs, Reason, Request, Samples
from moray_worker.scheduling.drafting.speculator import Offer, Speculator
from moray_worker.scheduling.invariance import AnyCuts, ExactCuts
from moray_worker.scheduling.moves import Move, MoveKind
from moray_worker.scheduling.plan import LAST_SAMPLED, Plan, PlanBuilder, Row
from moray_worker.scheduling.pools import PAGE_TOKENS, Limits, Pool, pages_for
from moray_worker.scheduling.prefix_cache.cache import Hit, PrefixCache
from moray_worker.scheduling.priorities import Priorities
from moray_worker.scheduling.sequence import SequenceState

log = structlog.get_logger()

_MOST_CONSIDERED = 1024  # Waiting sequences, in one step.


@dataclass(frozen=True)
class Step:
    plan: Plan
    sampling: list[SequenceState]  # The owner of each row that samples.
    output: Output  # What is known before it runs. `record` adds the rest.
    scored: list[tuple[SequenceState, range]]  # Prompt positions.
    offer: Offer | None  # Set if it could have had drafts.


@dataclass
class _Outline:
    """A step while it is being planned."""

    budget: int
    builder: PlanBuilder = field(default_factory=PlanBuilder)
    decode: dict[SequenceState, Row] = field(default_factory=dict)
    prefill: dict[SequenceState, Row] = field(default_factory=dict)
    recalled: dict[SequenceState, Row] = field(default_factory=dict)
    output: Output = field(default_factory=Output)
    offer: Offer | None = None

    def step(self, number: int, limits: Limits) -> Step:
        kinds = self.decode, self.prefill, self.recalled
        decode, prefill, recalled = (list(rows.values()) for rows in kinds)
        plan = self.builder.build(number, decode, prefill, recalled, limits.pad)
        sampling = [sequence for rows in kinds for sequence, row in rows.items() if row.samples]
        scored = [
            (sequence, range(row.start + 1, row.start + 1 + len(row.targets)))
            for rows in (kinds if plan.lengths.scored_indices else ())
            for sequence, row in rows.items()
            if row.targets
        ]
        return Step(plan, sampling, self.output, scored, self.offer)


class Scheduler:
    def __init__(self, limits: Limits, vocab_size: int) -> None:
        assert pages_for(limits.max_model_len) <= limits.pages, "the longest sequence must fit alone"
        self.limits = limits
        self.slots = Pool(limits.slots)
        self.pages = Pool(limits.pages)
        self._cuts = ExactCuts() if limits.batch_invariant else AnyCuts()
        self.cache = PrefixCache(limits.prefix_cache, self.slots, self.pages, self._cuts)
        self.running: dict[int, SequenceState] = {}  # Oldest first, as is `waiting`.
        self.waiting: OrderedDict[int, SequenceState] = OrderedDict()
        self.adjusted: set[int] = set()  # The requests that have adjustments.
        self.speculator = Speculator(limits.speculation) if limits.speculation else None
        self.steps = 0
        self.preemptions = 0
        self._vocab_size = vocab_size
        self._priorities = Priorities()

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
        if request.generated:  # It comes from a lost replica, and its reader is waiting in mid-sentence.
            begun = list(takewhile(lambda each: each.has_output, self.waiting.values()))
            self.waiting[request.id] = sequence
            for each in reversed([*begun, sequence]):
                self.waiting.move_to_end(each.id, last=False)
        else:
            self.waiting[request.id] = sequence
            self._priorities.add(sequence)
        if request.adjusts:
            self.adjusted.add(request.id)
        self.cache.announce(sequence)
        return None

    def cancel(self, request_id: int) -> None:
        if sequence := self.running.get(request_id) or self.waiting.get(request_id):
            self._end(sequence)

    def cancel_all(self) -> None:
        for request_id in [*self.running, *self.waiting]:
            self.cancel(request_id)

    def submit_on_noise(self, requests: list[Request]) -> list[Ending]:
        """For timing an idle engine: noise stands in for the caches of all but each prompt's last token."""
        self.cache.store.clear()
        self.cache.store.moves.append(Move(MoveKind.NOISE))
        endings = [self.submit(request) for request in requests]
        for sequence in self.waiting.values():
            sequence.presumed = len(sequence.tokens) - 1
        return [ending for ending in endings if ending]

    def plan(self) -> Step | None:
        """The next step, or None if nothing can run before the steps in flight are recorded."""
        budget = self._budget()
        outline = _Outline(budget)
        self.cache.start_step()
        younger = len(self.running)
        for sequence in list(self.running.values()):
            younger -= 1
            self._add_row(sequence, outline, younger)
        if self.waiting:
            self._admit_waiting(outline)
        if outline.budget == budget:
            return None
        self.steps += 1
        if self.speculator and not outline.prefill and not outline.recalled:
            self._widen(outline, self.speculator)
        outline.builder.move(self.cache.take_moves())
        outline.output.step_tokens = budget - outline.budget
        return outline.step(self.steps, self.limits)

    def record(self, step: Step, samples: Samples) -> Output:
        """Takes a step's tokens. Steps must be recorded in the order in which they were planned."""
        output = step.output
        scores = iter(samples.prompt_logprobs)
        for sequence, positions in step.scored:
            top = sequence.request.sampling.prompt_logprobs
            entries = [
                Logprobs(own, ids[:top], values[:top]) for own, ids, values in islice(scores, len(positions))
            ]
            output.prompt_logprobs.append(PromptLogprobs(sequence.id, positions.start, entries))
        draws: Iterable[tuple[int, tuple[SequenceState, int]]]
        if self.speculator and step.offer and step.offer.width > 1:
            draws = self.speculator.kept_draws(step.sampling, step.offer, samples.tokens)
        else:
            draws = enumerate(zip(step.sampling, samples.tokens, strict=True))
        for row, (sequence, token) in draws:
            sequence.in_flight -= 1
            if sequence.ended:
                continue
            if token < 0:
                cause = sequence.grammar_error or "the model's logits were not finite"
                reason = Reason.REFUSED if sequence.grammar_error else Reason.FAILED
                logged = "its options or grammar" if sequence.grammar_error else cause  # That may quote it.
                log.error("no token can be drawn", request_id=sequence.request.label, cause=logged)
                output.endings.append(Ending(sequence.id, reason, cause))
                self._end(sequence, corrupt=sequence.grammar_error is None)
                continue
            if (wanted := sequence.logprobs) is not None:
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

    def _widen(self, outline: _Outline, speculator: Speculator) -> None:
        """Drafts take only pages that no sequence has to give up."""
        if not all(row.samples and not row.targets for row in outline.decode.values()):
            return
        sequences, limits = list(outline.decode), self.limits
        starts = [each.planned - 1 + each.unsure for each in sequences]  # At the latest.
        widest = min(limits.widest, limits.step_draws // len(starts), limits.max_model_len - max(starts))
        offer = speculator.offer(sequences, widest if self.pages.available >= len(starts) else 1)
        outline.offer = offer
        if offer.width == 1:
            return
        for sequence, start, limit in zip(sequences, starts, offer.limits, strict=True):
            if start + offer.width > len(sequence.pages) * PAGE_TOKENS:
                self._grow(sequence, outline.builder)
            sequence.unsure += limit
        outline.budget -= len(sequences) * (offer.width - 1)
        outline.builder.widen(offer.width, offer.words)

    def _budget(self) -> int:
        most, beside_decodes = self.limits.step_tokens, self.limits.prompt_tokens_beside_decodes
        if beside_decodes is None or beside_decodes >= most:
            return most
        decodes = sum(
            sequence.planned + 1 == len(sequence.tokens) + sequence.in_flight < sequence.max_length
            for sequence in self.running.values()
        )
        return min(most, decodes + beside_decodes) if decodes else most

    def _problem_with(self, request: Request) -> str | None:
        # The coordinator validates first. These are the faults that would harm other requests.
        longest = self.limits.max_model_len - 1
        if request.id in self.running or request.id in self.waiting:
            return f"id {request.id} is in use"
        if not 0 < len(request.prompt) <= longest:
            return f"prompt has {len(request.prompt)} tokens, and must have 1 to {longest}"
        for name, tokens in ("prompt", request.prompt), ("generated", request.generated):
            if len(tokens) and np.asarray(tokens, np.int64).view(np.uint64).max() >= self._vocab_size:
                return f"{name} has a token id outside 0 to {self._vocab_size - 1}"
        return None

    def _admit_waiting(self, outline: _Outline) -> None:
        """In their order, but past those that wait for a mask, or for a prefix that is being computed."""
        admitted = []
        for sequence in islice(self._priorities.order(self.waiting), _MOST_CONSIDERED):
            is_full = outline.budget < self._cuts.least_chunk or len(self.running) == self.limits.sequences
            # A preempted sequence first has to learn its last token, which its old slot held.
            if is_full or sequence.in_flight:
                break
            # A held one would get no row, and a plan with no rows is dropped, with its admissions.
            if sequence.held or (hit := self.cache.find(sequence)) is None:
                continue
            if not self._has_pages_for(sequence, hit, outline.builder):
                break
            self._admit(sequence, hit, outline)
            admitted.append(sequence)
        for sequence in admitted:
            del self.waiting[sequence.id]
            self._priorities.note_admission(sequence)

    def _has_pages_for(self, sequence: SequenceState, hit: Hit, builder: PlanBuilder) -> bool:
        pages = pages_for(len(sequence.tokens))
        if builder.mapped_pages + pages > self.limits.pages:  # A plan has room for no more.
            return False
        # Leave each running sequence a page to grow into, or the newcomer would soon be preempted.
        shared = sum(map(self.pages.is_owned, hit.shared_pages))
        return pages - shared + len(self.running) <= self.pages.available

    def _admit(self, sequence: SequenceState, hit: Hit, outline: _Outline) -> None:
        builder = outline.builder
        self.running[sequence.id] = sequence
        self.cache.start(sequence, hit)
        builder.admit(sequence.slot, sequence.planned, sequence.request.sampling)
        builder.map_pages(sequence.slot, 0, sequence.pages)
        if not sequence.was_started:
            outline.output.queued_seconds[sequence.id] = time.monotonic() - sequence.submitted_at
            if found := self.cache.count(sequence):
                outline.output.cached_tokens[sequence.id] = found
        sequence.was_started = True
        if sequence.planned == len(sequence.tokens):
            self._add_recalled_row(sequence, outline)
        else:
            self._add_row(sequence, outline)

    def _add_recalled_row(self, sequence: SequenceState, outline: _Outline) -> None:
        """The first row of a sequence whose every token is cached."""
        outline.recalled[sequence] = Row(sequence.slot, sequence.planned, [], True, *sequence.draw)
        outline.budget -= 1
        sequence.in_flight += 1

    def _add_row(self, sequence: SequenceState, outline: _Outline, younger: int = 0) -> None:
        """A chunk leaves one token of the budget to each of the `younger` running sequences."""
        known, start = len(sequence.tokens), sequence.planned
        length = known + sequence.in_flight
        if start == sequence.snapshot_at:
            self.cache.take_snapshot(sequence, is_last=length >= sequence.max_length)
        if not sequence.slot or sequence.held or not outline.budget or length >= sequence.max_length:
            return
        is_full = start + sequence.unsure == len(sequence.pages) * PAGE_TOKENS
        if is_full and not self._grow(sequence, outline.builder):
            return
        token_ids = [LAST_SAMPLED]
        targets: Sequence[int] = ()
        if start < known:
            room = min(outline.budget, max(self._cuts.least_chunk, outline.budget - younger))
            if (end := self._cuts.row_end(sequence, start + room)) == start:
                return
            end = self.cache.chunk_end(sequence, end)
            token_ids = sequence.tokens[start:end].tolist()
            if sequence.scores_prompt:
                targets = sequence.tokens[start + 1 : start + 1 + len(token_ids)]
                outline.builder.want_top_logprobs(sequence.request.sampling.prompt_logprobs or 0)
        count = len(token_ids)
        outline.budget -= count
        sequence.planned = start + count
        samples = start + count == length
        row = Row(sequence.slot, start, token_ids, samples, *sequence.draw, targets)
        (outline.decode if self._cuts.decodes(sequence, start, count) else outline.prefill)[sequence] = row
        sequence.in_flight += samples

    def _grow(self, sequence: SequenceState, builder: PlanBuilder) -> bool:
        """Finds the sequence one more page. False if it had to give way itself."""
        while not self.pages.available:
            # Rows are added oldest first, so the youngest is not in this step yet.
            youngest = next(reversed(self.running.values()))
            self._preempt(youngest)
            if youngest is sequence:
                return False
        self.cache.store.make_room(slots=0, pages=1)
        page = self.pages.take(1)
        builder.map_pages(sequence.slot, len(sequence.pages), page)
        sequence.pages += page
        return True

    def _preempt(self, sequence: SequenceState) -> None:
        log.debug("request preempted", request_id=sequence.request.label, tokens=len(sequence.tokens))
        self.preemptions += 1
        self.cache.preempt(sequence)
        self._release(sequence)
        self.waiting[sequence.id] = sequence
        self.waiting.move_to_end(sequence.id, last=False)

    def _end(self, sequence: SequenceState, corrupt: bool = False) -> None:
        sequence.ended = True
        self._priorities.discard(sequence)
        self.adjusted.discard(sequence.id)
        self.cache.end(sequence, corrupt)
        self._release(sequence)

    def _release(self, sequence: SequenceState) -> None:
        """Every ending and preemption comes through here. Safe to call twice."""
        self.running.pop(sequence.id, None)
        self.waiting.pop(sequence.id, None)
        if sequence.slot:
            self.slots.give_back([sequence.slot])
        self.pages.give_back(sequence.pages)
        sequence.slot, sequence.pages, sequence.planned = 0, [], 0
