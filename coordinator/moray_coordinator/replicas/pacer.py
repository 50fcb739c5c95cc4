"""Decides when a stream with new tokens is woken.

A message costs far more than a token. So streams are woken in turn at an even rate, and gather tokens
while they wait. The rate is the least that brings each its turn within HOLD_SECONDS; a few streams
never wait at all.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable

HOLD_SECONDS = 0.040
LEAST_WAKES_PER_SECOND = 4000
_TICK_SECONDS = 0.001


class Pacer:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._waiting: deque[tuple[Callable[[], None], bool]] = deque()
        self._longest_line = 0  # Since the line was last empty.
        self._credit = 0.0
        self._credited_at = clock()

    def schedule(self, wake: Callable[[], None], writes_grpc: bool = False) -> None:
        if not self._waiting:
            asyncio.get_running_loop().call_soon(self._run)
        self._waiting.append((wake, writes_grpc))

    def _run(self) -> None:
        self._longest_line = max(self._longest_line, len(self._waiting))
        rate = max(LEAST_WAKES_PER_SECOND, self._longest_line / HOLD_SECONDS)
        now = self._clock()
        self._credit = min(self._credit + rate * (now - self._credited_at), rate * HOLD_SECONDS)
        self._credited_at = now
        writes_grpc = False
        while self._credit >= 1 and self._waiting and not writes_grpc:
            self._credit -= 1
            wake, writes_grpc = self._waiting.popleft()
            wake()

        loop = asyncio.get_running_loop()
        if not self._waiting:
            self._longest_line = 0
        elif self._credit >= 1:
            # grpc.aio keeps up with one finished operation for each turn of the event loop. Writing in
            # every second turn leaves room for new calls, which would otherwise queue behind all streams.
            loop.call_soon(loop.call_soon, self._run)
        else:
            loop.call_later(_TICK_SECONDS, self._run)
