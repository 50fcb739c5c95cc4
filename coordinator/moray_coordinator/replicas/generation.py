"""The one record of a request in flight. A replica writes to it, and never waits for its reader."""

import asyncio
import itertools
from array import array
from collections.abc import Callable

from moray_coordinator.errors import RequestError
from moray_coordinator.generation.request import FinishReason, TokenLogprobs, ValidRequest
from moray_coordinator.replicas.pacer import Pacer

_ids = itertools.count(1)


class Generation:
    """`request` and `tokens` are all that a replica needs to carry on from here."""

    def __init__(self, request: ValidRequest, pacer: Pacer) -> None:
        self.id = next(_ids)
        self.request = request
        self.tokens = array("i")
        self.logprobs: list[TokenLogprobs] = []
        self.prompt_logprobs: list[TokenLogprobs] = []
        self.queued_seconds = 0.0
        self.cached_tokens = 0
        self.ending: FinishReason | RequestError | None = None
        self.streams_over_grpc = False
        self.listener: Callable[[], None] | None = None  # For a reader that is not a task.
        self._pacer = pacer
        self._reader: asyncio.Future[None] | None = None
        self._wake_scheduled = False
        self._has_news = False

    def add_token(self, token: int) -> None:
        self.tokens.append(token)
        if self._wake_scheduled:
            return
        if len(self.tokens) == 1:  # Someone is watching an empty screen.
            self._wake()
        else:
            self._wake_scheduled = True
            self._pacer.schedule(self._take_turn, self.streams_over_grpc)

    def end(self, ending: FinishReason | RequestError) -> None:
        self.ending = ending
        self._wake()

    async def wait_for_news(self) -> None:
        if not self._has_news and self.ending is None:
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        self._has_news = False

    def _take_turn(self) -> None:
        self._wake_scheduled = False
        if self.listener:
            self.listener()
        else:
            self._wake()

    def _wake(self) -> None:
        self._has_news = True
        if self.listener:  # Not at once: the rest of the replica's update may hold this reply's end.
            asyncio.get_running_loop().call_soon(self.listener)
        elif self._reader is not None and not self._reader.done():
            self._reader.set_result(None)
