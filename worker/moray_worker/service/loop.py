"""Keeps the engine on one thread. Other threads hand it work, and it never waits for them."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

from moray_protos import replica_pb2
from moray_worker.contract.request import Ending, Output, Reason
from moray_worker.execution.engine import Engine
from moray_worker.execution.grammars.supervisor import Grammars
from moray_worker.execution.timing import TimingError, profile_decode, time_decode
from moray_worker.service.messages import request_from

_TASK_SECONDS = 0.02  # Between two steps. A burst of requests must not pause those that are running.
_MASK_POLL_SECONDS = 0.0005

Outbox = SimpleQueue[Output | None]
"""One stream's outputs, bounded by the tokens that its requests asked for. None ends the stream."""


class EngineLoop:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.failure: str | None = None
        self._tasks: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._outbox: Outbox | None = None
        self.grammars = Grammars(engine.scheduler, engine.runner.model.vocab_size)

    def run(self) -> None:
        """Serves until `fail` is called or a step raises."""
        engine, grammars, tasks, planned = self.engine, self.grammars, self._tasks, 0
        while self.failure is None:
            if not engine.busy and not grammars.busy:
                tasks.get()()
            elif grammars.busy and planned == engine.scheduler.steps:  # All are waiting for their masks.
                with suppress(Empty):
                    tasks.get(timeout=_MASK_POLL_SECONDS)()
            planned = engine.scheduler.steps
            deadline = time.monotonic() + _TASK_SECONDS
            while not tasks.empty() and time.monotonic() < deadline:
                tasks.get()()
            self._send(engine.step())
            if grammars.busy:
                self._send(Output(endings=grammars.tend()))

    def fail(self, cause: str) -> None:
        self.failure = self.failure or cause
        self._tasks.put(lambda: None)
        if outbox := self._outbox:
            outbox.put(None)

    def switch_to(self, outbox: Outbox | None) -> None:
        """Cancels the last stream's requests, and sends later outputs to `outbox`."""

        def switch() -> None:
            self.grammars.cancel_all()
            self._outbox = outbox

        self._tasks.put(switch)

    def command(self, outbox: Outbox, commands: replica_pb2.Commands) -> None:
        grammars = commands.grammars[:]

        def cancel_and_reset() -> None:
            for request_id in commands.cancellations if outbox is self._outbox else ():
                self.grammars.cancel(request_id)
            if commands.reset_prefix_cache:
                self.engine.scheduler.cache.store.clear()

        def submit(submission: replica_pb2.Submission) -> None:
            if outbox is self._outbox and (ending := self._submit(submission, grammars)):
                self._send(Output(endings=[ending]))

        self._tasks.put(cancel_and_reset)
        for submission in commands.submissions:
            self._tasks.put(partial(submit, submission))

    def time_decode(
        self, rows: int, context: int, steps: int, profile: bool
    ) -> Future[replica_pb2.TimeDecodeResponse]:
        response: Future[replica_pb2.TimeDecodeResponse] = Future()

        def measure() -> None:
            try:
                seconds = time_decode(self.engine, rows, context, steps)
                parts = profile_decode(self.engine, rows, context) if profile else {}
            except TimingError as error:
                response.set_exception(error)
                return
            timed = replica_pb2.TimeDecodeResponse(steps=steps, seconds=seconds)
            for name, (seconds, floor) in parts.items():
                timed.parts.add(name=name, seconds=seconds, floor_seconds=floor)
            response.set_result(timed)

        self._tasks.put(measure)
        return response

    def _submit(self, submission: replica_pb2.Submission, grammars: Sequence[str]) -> Ending | None:
        try:
            request = request_from(submission, grammars, self.engine.runner.model.vocab_size)
        except ValueError as error:
            return Ending(submission.id, Reason.REFUSED, f"{error!s:.300}")
        return self.grammars.submit(request)

    def _send(self, output: Output) -> None:
        if self._outbox and (output.step_tokens or output.endings):
            self._outbox.put(output)
