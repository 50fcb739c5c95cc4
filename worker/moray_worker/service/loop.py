"""Keeps the engine on one thread. Other threads hand it work, and it never waits for them."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

from moray_protos import replica_pb2
from moray_worker.contract.request import Ending, Output, Reason
from moray_worker.execution.engine import Engine
from moray_worker.execution.grammars import Grammars
from moray_worker.execution.timing import TimingError, profile_decode, time_decode
from moray_worker.service.messages import request_from

Outbox = SimpleQueue[Output | None]
"""One stream's outputs, bounded by the tokens that its requests asked for. None ends the stream."""


class EngineLoop:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.failure: str | None = None
        self._tasks: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._outbox: Outbox | None = None
        self.grammars = Grammars(engine.runner.model.vocab_size)
        self._compiler = ThreadPoolExecutor(2, "grammars")
        self._compiling: dict[int, Future[Any]] = {}  # By request id.

    def run(self) -> None:
        """Serves until `fail` is called or a step raises."""
        engine, tasks = self.engine, self._tasks
        while self.failure is None:
            if not engine.busy:
                tasks.get()()
            for _ in range(tasks.qsize()):
                tasks.get()()
            self._send(engine.step())

    def fail(self, cause: str) -> None:
        self.failure = self.failure or cause
        self._tasks.put(lambda: None)
        if outbox := self._outbox:
            outbox.put(None)

    def switch_to(self, outbox: Outbox | None) -> None:
        """Cancels the last stream's requests, and sends later outputs to `outbox`."""

        def switch() -> None:
            self.engine.scheduler.cancel_all()
            self._compiling.clear()
            self._outbox = outbox

        self._tasks.put(switch)

    def command(self, outbox: Outbox, commands: replica_pb2.Commands) -> None:
        def apply() -> None:
            if outbox is not self._outbox:
                return
            scheduler = self.engine.scheduler
            endings = [self._submit(submission) for submission in commands.submissions]
            self._send(Output(endings=[ending for ending in endings if ending]))
            for request_id in commands.cancellations:
                scheduler.cancel(request_id)
                if compiling := self._compiling.pop(request_id, None):
                    compiling.cancel()
            if commands.reset_prefix_cache:
                scheduler.cache.store.clear()

        self._tasks.put(apply)

    def time_decode(
        self, rows: int, context: int, steps: int, profile: bool
    ) -> Future[replica_pb2.TimeDecodeResponse]:
        response: Future[replica_pb2.TimeDecodeResponse] = Future()

        def measure() -> None:
            try:
                timed = replica_pb2.TimeDecodeResponse(
                    steps=steps, seconds=time_decode(self.engine, rows, context, steps)
                )
                for name, (seconds, floor) in (
                    profile_decode(self.engine, rows, context).items() if profile else ()
                ):
                    timed.parts.add(name=name, seconds=seconds, floor_seconds=floor)
                response.set_result(timed)
            except TimingError as error:
                response.set_exception(error)

        self._tasks.put(measure)
        return response

    def _submit(self, submission: replica_pb2.Submission) -> Ending | None:
        """A request with a grammar joins the queue once that has compiled, so that no other waits for it."""
        scheduler, grammar = self.engine.scheduler, submission.adjustments.grammar
        if not grammar:
            return scheduler.submit(request_from(submission))

        def join() -> None:
            if self._compiling.get(submission.id) is not matcher:
                return
            del self._compiling[submission.id]
            ending: Ending | None
            if error := matcher.exception():
                ending = Ending(submission.id, Reason.REFUSED, str(error))
            else:
                ending = scheduler.submit(request_from(submission, matcher.result()))
            self._send(Output(endings=[ending] if ending else []))

        matcher = self._compiler.submit(self.grammars.compile, grammar, submission.generated)
        self._compiling[submission.id] = matcher
        matcher.add_done_callback(lambda _: self._tasks.put(join))
        return None

    def _send(self, output: Output) -> None:
        if self._outbox and (output.step_tokens or output.endings):
            self._outbox.put(output)
