"""The rank's side of the jobs that make masks. Nothing here waits for longer than it is told to."""

import select
import struct
import time
from array import array
from collections import deque
from collections.abc import Iterable, Sequence

from moray_worker.contract.confinement import HEADER, TOO_DEAR, ForkServer, Frame

# To the job: its grammar, and a request's new tokens, drafts and end. From it: answers to the first three.
GRAMMAR, TOKENS, DRAFTS, END, COMPILED, MASK, PROBLEM, MASKS_AHEAD = range(8)
COST = struct.Struct("<d")  # The CPU seconds that a mask took, which come before its bits.
SERVER_FAULT = "the process that makes masks failed; see the log"

# A mask this quick is made while the device runs the model. Time beyond it is the request's debt.
_FREE_SECONDS = 0.002
_MOST_DEBT_SECONDS = 0.05
_DEBT_FOR_LATENESS = 0.5
_SILENCE_SECONDS = 60
_READ_BYTES = 2**18


class Matcher:
    """One request's place in its grammar."""

    def __init__(self, request_id: int, job: "GrammarJob", generated: Sequence[int]) -> None:
        self.id = request_id
        self.job = job
        self.tokens = array("i", generated)
        self.mask: memoryview | None = None  # A bit for each token that may follow `tokens`.
        self.problem: str | None = None
        self.missed_a_step = False
        self.looks_unanswered = 0
        self._is_looking = False
        self._masks_ahead = memoryview(b"")  # One after each draft that the grammar allows.
        self._debt = 0.0
        job.add(self)

    @property
    def is_answered(self) -> bool:
        return self.mask is not None or self.problem is not None

    @property
    def awaits_masks(self) -> bool:
        return self.problem is None and (self.mask is None or self.looks_unanswered > 0)

    @property
    def is_slow(self) -> bool:
        """No step should wait for its masks."""
        return self._debt > _MOST_DEBT_SECONDS

    def catch_up(self, tokens: Sequence[int], prompt_length: int) -> None:
        """Asks for the mask that follows a sequence's tokens, unless it has been asked for."""
        if new := array("i", tokens[prompt_length + len(self.tokens) :]):
            self.tokens += new
            self.mask = None
            self.job.ask(self, new)

    def look_ahead(self, drafts: list[int]) -> None:
        """Asks for the masks that would follow each of these tokens."""
        self._masks_ahead = memoryview(b"")
        # Drafts must not make it slow.
        self._is_looking = bool(drafts) and self._debt < _MOST_DEBT_SECONDS / 2
        if self._is_looking:
            self.looks_unanswered += 1
            self.job.ask(self, array("i", drafts), DRAFTS)

    def mask_after(self, drafts: int) -> memoryview | None:
        """None, or empty, if it is not known."""
        if not self.mask or self.problem:
            return None
        size = len(self.mask)
        return self._masks_ahead[(drafts - 1) * size : drafts * size] if drafts else self.mask

    def miss_step(self) -> None:
        self.missed_a_step = True
        self._debt += _DEBT_FOR_LATENESS

    def hear(self, kind: int, payload: bytes) -> None:
        if kind == PROBLEM:
            self.problem = payload.decode()
            return
        self._debt = max(0, self._debt + COST.unpack_from(payload)[0] - _FREE_SECONDS)
        if kind == MASK:
            self.mask = memoryview(payload)[COST.size :]
            return
        self.looks_unanswered -= 1
        if self._is_looking and not self.looks_unanswered:  # Or they are for a step that has gone.
            self._masks_ahead = memoryview(payload)[COST.size :]


class GrammarJob:
    """A grammar's process. If it dies, the request that it was working on fails. The others get a new one."""

    def __init__(self, forks: ForkServer, grammar: str) -> None:
        self.grammar = grammar
        self.matchers: dict[int, Matcher] = {}
        self._forks = forks
        self._unread = b""
        self._start()

    def add(self, matcher: Matcher) -> None:
        self.matchers[matcher.id] = matcher
        self.ask(matcher, matcher.tokens)

    def remove(self, matcher: Matcher) -> None:
        del self.matchers[matcher.id]
        self.unsent += Frame(END, matcher.id).encode()

    def ask(self, matcher: Matcher, tokens: "array[int]", kind: int = TOKENS) -> None:
        if not self.asked:
            self._heard_at = time.monotonic()
        self.asked.append(matcher)
        self.unsent += Frame(kind, matcher.id, tokens.tobytes()).encode()

    def exchange(self) -> None:
        """Sends and takes what it can without waiting."""
        try:
            if self.unsent:
                del self.unsent[: self.socket.send(self.unsent)]
        except OSError:
            pass  # Reading tells a full socket from a closed one.
        try:
            while data := self.socket.recv(_READ_BYTES):
                self._take(data)
                if not self.asked:
                    return
        except BlockingIOError:
            if not self.asked or time.monotonic() - self._heard_at < _SILENCE_SECONDS:
                return
        except OSError:
            pass
        self._restart()

    def _take(self, data: bytes) -> None:
        data, start = self._unread + data, 0
        while start + HEADER.size <= len(data):
            kind, _, length = HEADER.unpack_from(data, start)
            if (end := start + HEADER.size + length) > len(data):
                break
            if kind == COMPILED:
                self._has_compiled = True
            else:
                self.asked.popleft().hear(kind, data[end - length : end])
            start = end
        self._unread, self._heard_at = data[start:], time.monotonic()

    def _start(self) -> None:
        self.socket = self._forks.fork()
        self.unsent = bytearray(Frame(GRAMMAR, 0, self.grammar.encode()).encode())
        self.asked: deque[Matcher] = deque()  # Answers come in this order.
        self._unread = b""  # The start of a frame.
        self._has_compiled = False

    def _restart(self) -> None:
        culprits = list(self.asked)[:1] if self._has_compiled else list(self.matchers.values())
        is_to_blame = self._has_compiled or self._forks.is_serving
        for matcher in culprits:
            matcher.problem = TOO_DEAR if is_to_blame else SERVER_FAULT
        self.socket.close()
        self._start()
        for matcher in self.matchers.values():
            if matcher.problem is None:
                matcher.mask, matcher.looks_unanswered = None, 0
                self.ask(matcher, matcher.tokens)


def wait_for_masks(matchers: Iterable[Matcher], seconds: float) -> None:
    deadline, waiting = time.monotonic() + seconds, list(matchers)
    ready = {matcher.job for matcher in waiting if matcher.awaits_masks}
    while ready:
        for job in ready:
            job.exchange()
        waiting = [matcher for matcher in waiting if matcher.awaits_masks]
        if not waiting or (left := deadline - time.monotonic()) <= 0:
            return
        jobs, poller = {job.socket.fileno(): job for job in {each.job for each in waiting}}, select.poll()
        for number, job in jobs.items():
            poller.register(number, select.POLLIN | (select.POLLOUT if job.unsent else 0))
        ready = {jobs[number] for number, _ in poller.poll(1000 * left)}
