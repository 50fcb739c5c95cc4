"""Stands between the scheduler and the requests that have a grammar, so that none of them delays another.

A request joins the queue once its first mask is known. After that, a step waits a moment for its masks. One
that misses a step leaves the scheduler, and resumes when the mask has come. While its masks are slow, it is
held back until each is known, and so runs in fewer steps than the others.
"""

import json
from collections.abc import Sequence
from dataclasses import replace

from moray_worker.contract.confinement import ForkServer
from moray_worker.contract.request import Ending, Reason, Request
from moray_worker.execution.grammars.matcher import SERVER_FAULT, GrammarJob, Matcher, wait_for_masks
from moray_worker.scheduling.scheduler import Scheduler

_MOST_REQUESTS_IN_A_JOB = 128
_MOST_IDLE_JOBS = 8  # Kept, since clients send the same schema again and again.
_SPARE_MATCHERS = 16  # Beyond those that can run at once, so that the next requests are ready in time.


class Grammars:
    def __init__(self, scheduler: Scheduler, vocab_size: int) -> None:
        self._scheduler = scheduler
        self._vocab_size = vocab_size
        self._forks: ForkServer | None = None
        self._jobs: list[GrammarJob] = []  # The longest unused come first.
        self._queued: dict[int, Request] = {}  # Without a matcher yet.
        self._outside: dict[int, Request] = {}  # Waiting for a mask before they go to the scheduler.
        self._matchers: dict[int, Matcher] = {}

    @property
    def busy(self) -> bool:
        return bool(self._queued or self._matchers)

    def load_tokenizer(self, definition: str, eos_token_ids: Sequence[int]) -> None:
        setup = {"definition": definition, "vocab_size": self._vocab_size, "eos_token_ids": [*eos_token_ids]}
        self._forks = ForkServer(f"{__package__}.masker", json.dumps(setup).encode())

    def submit(self, request: Request) -> Ending | None:
        if not request.grammar:
            return self._scheduler.submit(request)
        if self._forks is None:
            return Ending(request.id, Reason.REFUSED, "the replica has no tokenizer for its grammar")
        self._queued[request.id] = request
        return None

    def cancel(self, request_id: int) -> None:
        self._scheduler.cancel(request_id)
        self._queued.pop(request_id, None)
        self._outside.pop(request_id, None)
        if matcher := self._matchers.pop(request_id, None):
            job = matcher.job
            job.remove(matcher)
            idle = [each for each in self._jobs if not each.matchers and each is not job]
            if not job.matchers and (job.asked or matcher.problem):
                self._close(job)  # What it is working on is for nobody.
            elif not job.matchers:
                job.exchange()  # So that it frees what its requests held.
                if len(idle) >= _MOST_IDLE_JOBS:
                    self._close(idle[0])

    def cancel_all(self) -> None:
        self._scheduler.cancel_all()
        for request_id in [*self._queued, *self._matchers]:
            self.cancel(request_id)

    def tend(self) -> list[Ending]:
        """Call this after every step, and every moment while `busy`. It never waits."""
        while self._queued and len(self._matchers) < self._scheduler.limits.sequences + _SPARE_MATCHERS:
            request = self._queued.pop(next(iter(self._queued)))
            matcher = self._matchers[request.id] = Matcher(
                request.id, self._job_for(request), request.generated
            )
            self._outside[request.id] = replace(request, matcher=matcher)
        endings = [ending for matcher in list(self._matchers.values()) if (ending := self._tend(matcher))]
        wait_for_masks(self._matchers.values(), 0)
        return endings

    def _tend(self, matcher: Matcher) -> Ending | None:
        scheduler = self._scheduler
        sequence = scheduler.running.get(matcher.id) or scheduler.waiting.get(matcher.id)
        if sequence is None and matcher.id not in self._outside:
            self.cancel(matcher.id)  # It has ended.
        elif matcher.problem is not None:
            self.cancel(matcher.id)
            if matcher.problem == SERVER_FAULT:
                return Ending(matcher.id, Reason.FAILED, SERVER_FAULT)
            return Ending(matcher.id, Reason.REFUSED, f"its grammar cannot be used: {matcher.problem}")
        elif sequence is None:
            if matcher.is_answered:
                return scheduler.submit(self._outside.pop(matcher.id))
        elif matcher.missed_a_step:
            # The step has moved its state on, but drew no token.
            matcher.missed_a_step = False
            scheduler.cancel(matcher.id)
            self._outside[matcher.id] = replace(sequence.request, generated=matcher.tokens.tolist())
        elif sequence.held or matcher.is_slow:
            if not sequence.in_flight:
                matcher.catch_up(sequence.tokens, len(sequence.request.prompt))
            sequence.held = bool(sequence.in_flight) or not matcher.is_answered
        return None

    def _job_for(self, request: Request) -> GrammarJob:
        assert self._forks
        for job in self._jobs:
            if len(job.matchers) < _MOST_REQUESTS_IN_A_JOB and job.grammar == request.grammar:
                self._jobs.remove(job)
                job.exchange()  # If it died while idle, this request is not to blame.
                break
        else:
            job = GrammarJob(self._forks, request.grammar)
        self._jobs.append(job)
        return job

    def _close(self, job: GrammarJob) -> None:
        self._jobs.remove(job)
        job.socket.close()
