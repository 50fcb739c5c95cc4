"""Decides when a stream with new tokens is woken.

A message costs far more than a token. So only so many streams are woken in each tick, and the others
gather more tokens while they wait their turn. Under that rate nothing waits at all.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable

TICK_SECONDS = 0.005
WAKES_PER_TICK = 64
# A stream that has waited this long is woken whatever the rate, which keeps a token's delay under 50 ms.
OVERDUE_SECONDS = 0.036


class Pacer:
    def __init__(self) -> None:
        self._waiting: deque[tuple[float, Callable[[], None]]] = deque()
        self._allowance = WAKES_PER_TICK
        self._ticking = False

    def schedule(self, wake: Callable[[], None]) -> None:
        if self._allowance > 0:
            self._allowance -= 1
            wake()
        else:
            self._waiting.append((time.monotonic(), wake))
        if not self._ticking:
            self._ticking = True
            asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick)

    def _tick(self) -> None:
        self._allowance = WAKES_PER_TICK
        self._ticking = bool(self._waiting)
        if self._ticking:
            asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick)
        overdue = time.monotonic() - OVERDUE_SECONDS
        while self._waiting and (self._allowance > 0 or self._waiting[0][0] < overdue):
            self._allowance -= 1
            self._waiting.popleft()[1]()
