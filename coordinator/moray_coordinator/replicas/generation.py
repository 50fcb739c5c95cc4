"""The one record of a request in flight. A replica writes to it, and never waits for its reader."""

import asyncio
import itertools
import time
from array import array
from collections.abc import Callable, Sequence
from typing import Literal

from moray_coordinator.errors import RequestError
from moray_coordinator.replicas.pacer import Pacer
from moray_coordinator.replicas.version import VersionTie
from moray_worker.contract.request import Logprobs, Request

FinishReason = Literal["stop", "length", "tool_calls", "abort"]

_ids = itertools.count(1)
_READER_SECONDS = 60  # A client that has stopped reading must not hold up a reload for ever.


class Generation:
    """`request` and `tokens` are all that a replica needs to carry on from here."""

    def __init__(self, request: Request, pacer: Pacer, tie: VersionTie | None = None) -> None:
        self.id = next(_ids)
        self.request = request
        self.tie = tie or VersionTie()
        self.tokens = array("i")
        self.logprobs: list[Logprobs] = []  # Of the tokens that have not been read.
        self.prompt_logprobs: list[Logprobs] = []
        self.queued_seconds = 0.0
        self.cached_tokens = 0
        self.ending: FinishReason | RequestError | None = None
        self.streams_over_grpc = False  # Each chunk will be a message, which the pacer has to space out.
        self.listener: Callable[[], None] | None = None  # Called when it is time to read.
        self.may_rewind = False  # Its reader may yet find that it thought for too long.
        self._ended_at = 0.0
        self._pacer = pacer
        self._has_turn_coming = False

    @property
    def needs_replica(self) -> bool:
        return self.ending is None or (
            self.may_rewind and time.monotonic() - self._ended_at < _READER_SECONDS
        )

    def add_token(self, token: int) -> None:
        self.tokens.append(token)
        if len(self.tokens) == 1:  # Someone is watching an empty screen.
            self.tie.has_tokens = True
            self._tell_soon()
        elif not self._has_turn_coming:
            self._has_turn_coming = True
            self._pacer.schedule(self._take_turn, self.streams_over_grpc)

    def end(self, ending: FinishReason | RequestError) -> None:
        self.ending, self._ended_at = ending, time.monotonic()
        self._tell_soon()

    def give_up_turn(self) -> None:
        self._has_turn_coming = False
        self._pacer.cancel(self._take_turn)

    def rewind(self, kept: int, forced: Sequence[int], request: Request) -> None:
        """Puts `forced` in place of the unread tokens. It must be on no replica."""
        self.id = next(_ids)  # Tokens may still be on their way under the old one.
        self.request, self.ending = request, None
        self.tokens[kept:] = array("i", forced)
        if request.sampling.logprobs is not None:
            self.logprobs = [Logprobs(0.0, (), ())] * len(forced)

    def _take_turn(self) -> None:
        self._has_turn_coming = False
        if self.listener:
            self.listener()

    def _tell_soon(self) -> None:
        if self.listener:  # Not at once: the rest of the replica's update may hold this reply's end.
            asyncio.get_running_loop().call_soon(self.listener)
